# The trainer writes versions here and every server reads them, so the storage class must allow many nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dcn-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
---
# Your pipeline keeps the click logs to train on in this volume's folder `recent`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dcn-clicks
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
