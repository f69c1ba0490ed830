# Keeps tenants' pods off the control planes. The expressions list namespaces and nodes, so tenancy.rs writes them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: { name: cairn-control-planes }
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: [{ apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding, bindings] }]
  matchConditions: [{ name: callers, expression: $isTenant }]
  validations:
    - message: $refusal
      expression: $isElsewhere
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: cairn-control-planes }
spec: { policyName: cairn-control-planes, validationActions: [Deny] }
