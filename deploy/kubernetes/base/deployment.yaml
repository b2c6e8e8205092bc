apiVersion: apps/v1
kind: Deployment
metadata:
  name: mfi-stream
spec:
  # One active replica and one standby. A standby reports ready, so a rolling update can finish.
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    spec:
      # Service links would add variables such as MFI_STREAM_PORT, which have the settings' prefix.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: mfi-stream
      containers:
        - name: worker
          image: mfi-stream
          envFrom:
            - configMapRef:
                name: mfi-stream
          env:
            - name: MFI_SECRETS_DIR
              value: /run/secrets/kafka
          ports:
            - name: http
              containerPort: 9464
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # The worker derives its thread count and its memory limit from these limits.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: kafka, mountPath: /run/secrets/kafka, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: 2Gi}
        # One key for each librdkafka property. A cluster without authentication needs none.
        - name: kafka
          secret:
            secretName: mfi-stream-kafka
            optional: true
            defaultMode: 0440
