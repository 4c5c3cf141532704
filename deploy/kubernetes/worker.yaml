apiVersion: apps/v1
kind: StatefulSet
metadata: {name: nextapp-worker}
spec:
  replicas: 2
  serviceName: nextapp-worker
  podManagementPolicy: Parallel
  # The store holds all that a disk does, and a disk with no worker would keep users who are forgotten later.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  selector: {matchLabels: {app: nextapp-worker}}
  template:
    metadata: {labels: {app: nextapp-worker}}
    spec:
      containers:
        - name: nextapp
          image: nextapp
          args: [serve, --listen, "0.0.0.0:9108"]
          env:
            - {name: NEXTAPP_DISK, value: /disk}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NEXTAPP_ADVERTISE, value: $(POD_NAME).nextapp-worker}
          volumeMounts: [{name: disk, mountPath: /disk}]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}  # --memory is half of it.
  volumeClaimTemplates:
    - metadata: {name: disk}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}  # for every partition's users, as one worker may have to hold all
---
apiVersion: v1
kind: Service
metadata: {name: nextapp-worker}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: nextapp-worker}
  ports: [{name: http, port: 9108}]
---
# Apps ask http://nextapp/predict, with the secret's NEXTAPP_TOKEN.
apiVersion: v1
kind: Service
metadata: {name: nextapp}
spec:
  selector: {app: nextapp-worker}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: nextapp-worker}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: nextapp-worker}}
