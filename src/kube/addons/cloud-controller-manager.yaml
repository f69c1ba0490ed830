# Labels Nodes, and makes load balancers. It may neither read a Secret nor make a token.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: "cairn:cloud-controller-manager" }
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, update, patch, delete] }
  - { apiGroups: [""], resources: [nodes/status, services/status], verbs: [update, patch] }
  - { apiGroups: [""], resources: [services], verbs: [get, list, watch, update, patch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [events], verbs: [create, update, patch] }
  - { apiGroups: [events.k8s.io], resources: [events], verbs: [create, update, patch] }
