# Workers for the cluster in kubernetes.yaml. docs/guides/deploy-workers.md explains the settings.
#
# It expects the Secret `raftsched-worker`, with a worker's token in `token` and the cluster's
# certificate authority in `ca.crt`.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: workers
  namespace: raftsched
spec:
  replicas: 2
  strategy:
    # A new worker is ready before an old one stops, and takes what that one hands back.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: workers
  template:
    metadata:
      labels:
        app.kubernetes.io/name: workers
    spec:
      # Keep this 10 s above --drain-timeout. Whatever is left after this long is killed.
      terminationGracePeriodSeconds: 30
      # Otherwise the cluster's Service would set variables that begin with RAFTSCHED_.
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: worker
          # An image of yours, with raftsched installed and tasks.py in its working directory.
          image: app:1.0
          # No shell comes between, since a shell would not pass SIGTERM on.
          command:
            - raftctl
            - worker
            - run
            - tasks:app
            - --drain-timeout=20s
            - --metrics-listen=0.0.0.0:9100
          env:
            - {name: RAFTSCHED_ENDPOINTS, value: "raftsched.raftsched.svc:7400"}
            - {name: RAFTSCHED_TLS_CA, value: /etc/raftsched/ca.crt}
            - name: RAFTSCHED_TOKEN
              valueFrom: {secretKeyRef: {name: raftsched-worker, key: token}}
          ports:
            - {name: metrics, containerPort: 9100}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          volumeMounts:
            - {name: ca, mountPath: /etc/raftsched, readOnly: true}
      volumes:
        - name: ca
          secret:
            secretName: raftsched-worker
            items: [{key: ca.crt, path: ca.crt}]
