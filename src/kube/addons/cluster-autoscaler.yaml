# Sizes the cloud's node groups. It may neither read a Secret nor make a token.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: "cairn:cluster-autoscaler" }
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, update, patch] }
  - { apiGroups: [""], resources: [pods/eviction], verbs: [create] }
  - { apiGroups: [""], resources: [pods/status], verbs: [update] }
  - apiGroups: [""]
    resources: [namespaces, persistentvolumeclaims, persistentvolumes, pods, replicationcontrollers, services]
    verbs: &read [get, list, watch]
  - { apiGroups: [apps], resources: [daemonsets, replicasets, statefulsets], verbs: *read }
  - { apiGroups: [batch], resources: [cronjobs, jobs], verbs: *read }
  - { apiGroups: [policy], resources: [poddisruptionbudgets], verbs: *read }
  - { apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceslices], verbs: *read }
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: *read
  - { apiGroups: [""], resources: [events], verbs: [create, update, patch] }
  - { apiGroups: [events.k8s.io], resources: [events], verbs: [create, update, patch] }
