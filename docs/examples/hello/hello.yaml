apiVersion: apps/v1
kind: Deployment
metadata: { name: hello }
spec:
  selector: { matchLabels: { app: hello } }
  template:
    metadata: { labels: { app: hello } }
    spec:
      # Only a node whose evidence passed lately has this label.
      nodeSelector: { node-restriction.kubernetes.io/cairn-assurance: tpm }
      containers:
        - name: hello
          image: example.com/hello:1
          # The image is loaded, not pulled.
          imagePullPolicy: Never
          readinessProbe: { httpGet: { port: 8080 } }
---
apiVersion: v1
kind: Service
metadata: { name: hello }
spec:
  selector: { app: hello }
  ports: [{ port: 80, targetPort: 8080 }]
