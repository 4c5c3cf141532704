# Set the broker, the bucket, the images and ingest's topic, create the secret, then: kubectl apply -k .
#   kubectl create secret generic nextapp --from-literal NEXTAPP_TOKEN=... --from-literal AWS_ACCESS_KEY_ID=...
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, trainer.yaml, ingest.yaml]
configMapGenerator:
  - name: nextapp
    literals:
      - NEXTAPP_KAFKA=kafka:9092
      - NEXTAPP_PARTITIONS=4
      - NEXTAPP_STATE=s3://your-bucket/nextapp
images:
  - {name: nextapp, newTag: 0.3.0}
  - {name: nextapp-trainer, newTag: 0.3.0}
patches:
  - path: pod.yaml
    target: {kind: Deployment|StatefulSet}
