apiVersion: v1
kind: Service
metadata:
  name: dcn
  labels:
    app.kubernetes.io/name: dcn
spec:
  selector:
    app.kubernetes.io/name: dcn
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dcn
  labels:
    app.kubernetes.io/name: dcn
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels:
      app.kubernetes.io/name: dcn
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dcn
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40 # the delay before stop, the drain of 20 s, and some to spare
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: dcn
      containers:
        - name: dcn
          image: dcn-serve
          command: [dcn, serve, /models/ads, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: DCN_API_KEY # kubectl create secret generic dcn --from-literal=api-key=...
              valueFrom:
                secretKeyRef:
                  name: dcn
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources: # a worker for each whole CPU of the limit
            requests:
              cpu: "2"
              memory: 2Gi
            limits:
              cpu: "2"
              memory: 2Gi
          startupProbe: # the port answers once the first version has been checked
            httpGet:
              path: /health/live
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet:
              path: /health/ready
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet:
              path: /health/live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop: # callers keep arriving until every proxy has heard that the pod is going
              sleep:
                seconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models
              mountPath: /models/ads
              readOnly: true
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: dcn-models
