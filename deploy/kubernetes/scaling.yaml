apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dcn
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: dcn
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 50 # either of two replicas can carry the whole load
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dcn
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: dcn
