//! Kubernetes on a node: its PKI, kubeadm, add-ons and controllers.
