# It runs on the control planes, so that a worker that was taken over cannot answer for the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: "cairn:coredns" }
rules:
  - { apiGroups: [""], resources: [endpoints, namespaces, pods, services], verbs: [list, watch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch] }
---
# The agent writes the `forward` block into /etc/upstream. As a pattern, the import may match nothing.
apiVersion: v1
kind: ConfigMap
metadata: { name: coredns, namespace: kube-system }
data:
  Corefile: |
    .:53 {
        errors
        ready
        kubernetes cluster.local in-addr.arpa ip6.arpa {
            pods insecure
            fallthrough in-addr.arpa ip6.arpa
        }
        import /etc/upstream/*.conf
        cache 30
        reload
        loadbalance
    }
---
apiVersion: v1
kind: Service
metadata: { name: kube-dns, namespace: kube-system, labels: { k8s-app: kube-dns } }
spec:
  clusterIP: $dnsAddress
  selector: { k8s-app: kube-dns }
  ports: [{ name: dns, protocol: UDP, port: 53 }, { name: dns-tcp, protocol: TCP, port: 53 }]
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: coredns, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:coredns" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "cairn:coredns" }
subjects: [{ kind: ServiceAccount, name: coredns, namespace: kube-system }]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: coredns, namespace: kube-system }
spec:
  selector: { matchLabels: { k8s-app: kube-dns } }
  template:
    metadata: { labels: { k8s-app: kube-dns } }
    spec:
      serviceAccountName: coredns
      tolerations: [{ operator: Exists }]
      dnsPolicy: Default
      nodeSelector: { node-role.kubernetes.io/control-plane: "" }
      priorityClassName: system-cluster-critical
      # Port 53 in the pod too, since that is the port that a NetworkPolicy sees.
      securityContext: { sysctls: [{ name: net.ipv4.ip_unprivileged_port_start, value: "53" }] }
      containers:
        - name: coredns
          image: cairn.invalid/base:1
          imagePullPolicy: Never
          command: [coredns, -conf, /etc/coredns/Corefile]
          ports: [{ name: dns, protocol: UDP, containerPort: 53 }, { name: dns-tcp, protocol: TCP, containerPort: 53 }]
          resources: { requests: { cpu: 50m, memory: 70Mi } }
          readinessProbe: { httpGet: { path: /ready, port: 8181 }, periodSeconds: 10, timeoutSeconds: 15 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
            runAsUser: 65534
          volumeMounts:
            - { name: usr, mountPath: /usr, readOnly: true }
            - { name: config, mountPath: /etc/coredns, readOnly: true }
            - { name: upstream, mountPath: /etc/upstream, readOnly: true }
      volumes:
        - { name: usr, hostPath: { path: /usr, type: Directory } }
        - { name: config, configMap: { name: coredns } }
        - { name: upstream, hostPath: { path: $upstreamFolder, type: DirectoryOrCreate } }
