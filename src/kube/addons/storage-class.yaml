# Volumes on the nodes' state disks.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: cairn-local
  annotations: { storageclass.kubernetes.io/is-default-class: "true" }
provisioner: cairn.io/local
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
