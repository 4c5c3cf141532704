apiVersion: apps/v1
kind: Deployment
metadata: {name: nextapp-trainer}
spec:
  replicas: 1
  strategy: {type: Recreate}  # One trainer at a time.
  selector: {matchLabels: {app: nextapp-trainer}}
  template:
    metadata: {labels: {app: nextapp-trainer}}
    spec:
      containers:
        - name: nextapp
          image: nextapp-trainer
          args: [train, --listen, "0.0.0.0:9108"]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
