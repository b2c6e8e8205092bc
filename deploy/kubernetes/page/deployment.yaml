apiVersion: apps/v1
kind: Deployment
metadata:
  name: mfi-stream-page
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: mfi-stream-page
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mfi-stream-page
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: page
          image: the-workers
          args: [serve]
          envFrom:
            - configMapRef:
                name: mfi-stream
          env:
            - {name: MFI_LISTEN, value: "0.0.0.0:8080"}
            - {name: MFI_TOKEN_FILE, value: /run/secrets/page/token}
            - {name: MFI_SECRETS_DIR, value: /run/secrets/kafka}
          ports:
            - name: http
              containerPort: 8080
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 15
            periodSeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: kafka, mountPath: /run/secrets/kafka, readOnly: true}
            - {name: token, mountPath: /run/secrets/page, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: 100Mi}
        - name: kafka
          secret: {secretName: mfi-stream-kafka, optional: true, defaultMode: 0440}
        - name: token
          secret: {secretName: mfi-stream-page, defaultMode: 0440}
