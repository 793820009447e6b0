# Three nodes with TLS, in the namespace `raftsched`. "Kubernetes" in docs/deployment.md has the
# commands that make the Secret and form the cluster.

# Gives each pod a name that outlives its address.
apiVersion: v1
kind: Service
metadata:
  name: peers
  namespace: raftsched
spec:
  clusterIP: None
  # A node gets ready by talking to the others, so they must find it before that.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: raftsched
  ports:
    - {name: grpc, port: 7400}
    - {name: peer, port: 7401}
---
# For clients and workers. Any node that is ready serves any call.
apiVersion: v1
kind: Service
metadata:
  name: raftsched
  namespace: raftsched
spec:
  selector:
    app.kubernetes.io/name: raftsched
  ports:
    - {name: grpc, port: 7400}
    - {name: https, port: 7402}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: raftsched
  namespace: raftsched
spec:
  # However many nodes there are, any two may be the majority of some partition.
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: raftsched
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: raftsched
  namespace: raftsched
spec:
  # Before you lower this, run `raftctl node remove` for the pods that will go.
  replicas: 3
  serviceName: peers
  # No node gets ready alone. Updates still go one pod at a time, each waiting for the last.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: raftsched
  template:
    metadata:
      labels:
        app.kubernetes.io/name: raftsched
    spec:
      # Otherwise the Service above would set variables that begin with RAFTSCHED_.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: raftsched
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: raftsched
      containers:
        - name: node
          # Built from cluster/Dockerfile, and pushed to a registry of yours.
          image: raftsched:0.2.0
          args:
            - serve
            - --data-dir=/var/lib/raftsched
            # Raise `resources` below in proportion. The Services and probes need no change.
            - --processes=1
            - --listen=0.0.0.0:7400
            - --advertise=$(POD).peers.raftsched.svc
            - --join=raftsched-0.peers.raftsched.svc:7401,raftsched-1.peers.raftsched.svc:7401,raftsched-2.peers.raftsched.svc:7401
            # Each machine is a zone. With more pods than availability zones, run a StatefulSet in
            # each availability zone, and put its name here.
            - --zone=$(MACHINE)
            - --tls-dir=/etc/raftsched/tls
            # The kubelet's gRPC probes cannot use TLS. This port serves health checks alone.
            - --health-listen=0.0.0.0:7403
            # A StatefulSet restarts whatever exits. So a node that was removed from the cluster
            # stays up, and not ready, until `replicas` is lowered.
            - --if-removed=idle
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: MACHINE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: peer, containerPort: 7401}
            - {name: https, containerPort: 7402}
            - {name: health, containerPort: 7403}
          startupProbe:
            grpc: {port: 7403}
            periodSeconds: 2
            failureThreshold: 60
          # It needs no quorum: restarting the survivors would not bring one back.
          livenessProbe:
            grpc: {port: 7403}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 7403, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Lets the Service stop sending new connections first.
            preStop:
              exec: {command: [sleep, "3"]}
          resources:
            # Each process uses one core. A CPU limit would stall its heartbeats.
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/raftsched}
            - {name: tls, mountPath: /etc/raftsched/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: raftsched-tls, defaultMode: 288} # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
