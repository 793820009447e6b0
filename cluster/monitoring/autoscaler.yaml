# Grows the workers of one queue before its tasks fall due, with KEDA and Prometheus.
# Its queries are tested, but it has not been run in Kubernetes.

apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: billing-workers
spec:
  scaleTargetRef:
    name: billing-workers # a Deployment that runs `raftctl worker run`
  # The forecast cannot know of tasks that have yet to be submitted. These are for them.
  minReplicaCount: 2
  maxReplicaCount: 200
  # The trigger that asks for the most pods wins. `threshold` is a worker's --concurrency.
  triggers:
    - type: prometheus
      name: coming
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        # Take the shortest horizon, of 5m, 15m and 60m, in which a new pod gets ready.
        query: max(max_over_time(raftsched_forecast_slots{tenant="default",queue="billing",horizon="5m"}[2m]))
        threshold: "16"
    # A task leaves the forecast when it starts.
    - type: prometheus
      name: running
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sum(raftsched_tasks{tenant="default",queue="billing",state="running"})
        threshold: "16"
