# A node that was admitted and has not registered with Kubernetes yet.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: joiningnodes.cairn.io }
spec:
  group: cairn.io
  scope: Cluster
  names: { kind: JoiningNode, plural: joiningnodes }
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - { name: Node, type: string, jsonPath: .spec.name }
        - { name: Deadline, type: string, jsonPath: .spec.deadline }
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [name, componentsReference]
              properties:
                name: { type: string }
                componentsReference: { type: string }
                deadline: { type: string, format: date-time }
