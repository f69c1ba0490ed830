# What readers and administrators may do. Readers are not bound to `view` itself, to which any chart can add rules.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: "cairn:readers" }
rules:
  - { apiGroups: [""], resources: [nodes, persistentvolumes], verbs: &read [get, list, watch] }
  - { apiGroups: [storage.k8s.io], resources: [storageclasses, csidrivers, csinodes, volumeattachments], verbs: *read }
  - { apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: *read }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:readers" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "cairn:readers" }
subjects: [{ kind: Group, name: "cairn:readers" }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:readers:view" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:aggregate-to-view" }
subjects: [{ kind: Group, name: "cairn:readers" }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:admins" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin }
subjects: [{ kind: Group, name: "cairn:admins" }]
