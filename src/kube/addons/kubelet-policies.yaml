# What NodeRestriction leaves open to a kubelet that was taken over.
# Its certificate has the group cairn:node:ID:ADDRESS:ROLE, and on a cloud :PROVIDER-ID after that.

# The API server dials whatever address a Node states, and pods are pinned to a node by this label.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: { name: cairn-own-node }
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: [{ apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes, nodes/status] }]
  matchConditions: [{ name: callers, expression: "'system:nodes' in request.userInfo.groups" }]
  validations:
    - message: a node may state only its own name and mesh address
      expression: >-
        object.?status.?addresses.orValue([]).all(a,
        a.type == 'Hostname' ? a.address == object.metadata.name : a.type == 'InternalIP'
        && request.userInfo.groups.exists(g, g.startsWith('cairn:node:') && g.split(':')[3] == a.address))
        && object.metadata.?labels[?'kubernetes.io/hostname'].orValue(object.metadata.name) == object.metadata.name
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: cairn-own-node }
spec: { policyName: cairn-own-node, validationActions: [Deny] }
---
# A mirror pod may carry any label, and so join any Service. Workers have no static pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: { name: cairn-mirror-pods }
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: [{ apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods] }]
  matchConditions: [{ name: callers, expression: "'system:nodes' in request.userInfo.groups" }]
  validations:
    - message: a worker may not create pods
      expression: request.userInfo.groups.exists(g, g.startsWith('cairn:node:') && g.split(':')[4] == 'control-plane')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: cairn-mirror-pods }
spec: { policyName: cairn-mirror-pods, validationActions: [Deny] }
