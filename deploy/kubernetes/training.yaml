apiVersion: batch/v1
kind: CronJob
metadata:
  name: dcn-train
spec:
  schedule: "17 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      activeDeadlineSeconds: 43200
      backoffLimit: 2
      podFailurePolicy:
        rules:
          - action: FailJob # the gate staged the version: that needs a person, not another try
            onExitCodes:
              containerName: train
              operator: In
              values: [3]
      template:
        metadata:
          labels:
            app.kubernetes.io/name: dcn-train
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          initContainers: # so that pruning follows only a training that went well
            - name: train
              image: dcn-train
              command: [dcn, train, /clicks/recent, --label, click, --out, /models/ads]
              env:
                - name: NUMBA_CACHE_DIR
                  value: /tmp/numba
              resources:
                requests:
                  cpu: "8"
                  memory: 16Gi
                limits:
                  cpu: "8"
                  memory: 16Gi
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: models
                  mountPath: /models/ads
                - name: clicks
                  mountPath: /clicks
                  readOnly: true
                - name: scratch
                  mountPath: /tmp
          containers:
            - name: prune
              image: dcn-serve
              command: [dcn, prune, /models/ads, --keep, "7"]
              resources:
                requests:
                  cpu: 500m
                  memory: 256Mi
                limits:
                  memory: 512Mi
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: models
                  mountPath: /models/ads
          volumes:
            - name: models
              persistentVolumeClaim:
                claimName: dcn-models
            - name: clicks
              persistentVolumeClaim:
                claimName: dcn-clicks
            - name: scratch
              emptyDir: {}
