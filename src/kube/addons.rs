//! What every cluster starts with: kube-proxy, CoreDNS, and Cairn's own rules and resources.

use std::path::Path;

use anyhow::{Context, Result};
use cairn_model::{ClusterSpec, Role, ports};
use kube::Client;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::{Value, json};

use super::client::ADMIN_GROUP;
use super::kubelet::{IDENTITY_GROUP_PREFIX, NODES_GROUP};
use super::{CONTROL_PLANE_ROLE, Paths, host_program, joining_node, merged, upstream_dns};

pub(super) const NAMESPACE: &str = "kube-system";
pub(super) const RBAC: &str = "rbac.authorization.k8s.io/v1";
/// In the pod too, since that is the port that a NetworkPolicy sees.
const DNS_PORT: u16 = 53;

pub async fn apply(client: &Client, spec: &ClusterSpec) -> Result<()> {
    let admins = binding("cairn:admins", "cluster-admin", json!({ "kind": "Group", "name": ADMIN_GROUP }));
    apply_all(client, super::operators::reader_rights()).await?;
    // Last, since no node gets a ticket before this resource exists.
    let gate = vec![joining_node::definition()];
    let own = vec![admins, super::volumes::storage_class()];
    apply_all(client, [own, kubelet_policies(), kube_proxy(spec), coredns(spec), gate].concat()).await
}

pub(super) async fn apply_all(client: &Client, manifests: Vec<Value>) -> Result<()> {
    for manifest in manifests {
        let object: DynamicObject = serde_json::from_value(manifest)?;
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("a manifest has no kind")?)?;
        let resource = ApiResource::from_gvk(&kind);
        let api = match &object.metadata.namespace {
            Some(namespace) => Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        };
        let name = object.metadata.name.as_deref().unwrap_or_default();
        api.patch(name, &PatchParams::apply("cairn").force().validation_strict(), &Patch::Apply(&object))
            .await
            .with_context(|| format!("cannot apply the {} {name}", kind.kind))?;
    }
    Ok(())
}

/// What NodeRestriction leaves open to a kubelet that was taken over.
fn kubelet_policies() -> Vec<Value> {
    let own = |field: usize, value: &str| {
        format!(
            "request.userInfo.groups.exists(g, g.startsWith('{IDENTITY_GROUP_PREFIX}') && g.split(':')[{field}] == {value})"
        )
    };
    // The API server dials whatever address a Node states, and pods are pinned to a node by this label.
    let own_addresses = format!(
        "object.?status.?addresses.orValue([]).all(a, \
         a.type == 'Hostname' ? a.address == object.metadata.name : a.type == 'InternalIP' && {})",
        own(3, "a.address")
    );
    let own_label =
        "object.metadata.?labels[?'kubernetes.io/hostname'].orValue(object.metadata.name) == object.metadata.name";
    let own_node = kubelet_policy(
        "cairn-own-node",
        json!({ "operations": ["CREATE", "UPDATE"], "resources": ["nodes", "nodes/status"] }),
        &format!("{own_addresses} && {own_label}"),
        "a node may state only its own name and mesh address",
    );
    // A mirror pod may carry any label, and so join any Service. Workers have no static pods.
    let mirror_pods = kubelet_policy(
        "cairn-mirror-pods",
        json!({ "operations": ["CREATE"], "resources": ["pods"] }),
        &own(4, &format!("'{}'", Role::ControlPlane)),
        "a worker may not create pods",
    );
    [own_node, mirror_pods].concat()
}

pub(super) fn kubelet_policy(name: &str, rule: Value, expression: &str, message: &str) -> Vec<Value> {
    admission_policy(name, rule, &format!("'{NODES_GROUP}' in request.userInfo.groups"), expression, message)
}

/// Denies the requests of `callers` for which `expression` does not hold.
pub(super) fn admission_policy(name: &str, rule: Value, callers: &str, expression: &str, message: &str) -> Vec<Value> {
    const GROUP: &str = "admissionregistration.k8s.io/v1";
    let policy = json!({ "spec": {
        "failurePolicy": "Fail",
        "matchConstraints": { "resourceRules": [merged(json!({ "apiGroups": [""], "apiVersions": ["v1"] }), rule)] },
        "matchConditions": [{ "name": "callers", "expression": callers }],
        "validations": [{ "expression": expression, "message": message }],
    } });
    let binding = json!({ "spec": { "policyName": name, "validationActions": ["Deny"] } });
    vec![
        object(GROUP, "ValidatingAdmissionPolicy", name, policy),
        object(GROUP, "ValidatingAdmissionPolicyBinding", name, binding),
    ]
}

fn kube_proxy(spec: &ClusterSpec) -> Vec<Value> {
    const NAME: &str = "kube-proxy";
    let pod = json!({
        "hostNetwork": true,
        "priorityClassName": "system-node-critical",
        "containers": [{
            "command": [
                NAME,
                "--proxy-mode=nftables",
                "--hostname-override=$(NODE_NAME)",
                format!("--cluster-cidr={}", spec.ranges.pods),
                // The firewall decides which of them the underlay reaches.
                "--nodeport-addresses=0.0.0.0/0",
            ],
            "env": [
                { "name": "NODE_NAME", "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } },
                // The API's service address works only once kube-proxy does.
                { "name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1" },
                { "name": "KUBERNETES_SERVICE_PORT", "value": ports::API_BALANCER.to_string() },
            ],
            "resources": { "requests": { "cpu": "50m" } },
            "securityContext": { "privileged": true },
        }],
    });
    daemon(NAME, NAME, "system:node-proxier", pod)
}

/// It runs on the control planes, so that a worker that was taken over cannot answer for the cluster.
fn coredns(spec: &ClusterSpec) -> Vec<Value> {
    const NAME: &str = "coredns";
    const APP: &str = "kube-dns";
    const ROLE: &str = "cairn:coredns";
    const UPSTREAM: &str = "/etc/upstream";
    let forward = format!("    {}\n", upstream_dns::import(Path::new(UPSTREAM)));
    let upstream = json!({ "path": Paths::under(Path::new("/")).upstream_dns(), "type": "DirectoryOrCreate" });
    let corefile = format!(
        ".:{DNS_PORT} {{\n    errors\n    health\n    ready\n    kubernetes cluster.local in-addr.arpa ip6.arpa {{\n        \
         pods insecure\n        fallthrough in-addr.arpa ip6.arpa\n    }}\n{forward}    cache 30\n    reload\n    loadbalance\n}}\n"
    );
    let pod = json!({
        "dnsPolicy": "Default",
        "nodeSelector": { CONTROL_PLANE_ROLE: "" },
        "priorityClassName": "system-cluster-critical",
        "securityContext": {
            "sysctls": [{ "name": "net.ipv4.ip_unprivileged_port_start", "value": DNS_PORT.to_string() }],
        },
        "containers": [{
            "command": [NAME, "-conf", "/etc/coredns/Corefile"],
            "volumeMounts": [
                {},
                { "name": "config", "mountPath": "/etc/coredns", "readOnly": true },
                { "name": "upstream", "mountPath": UPSTREAM, "readOnly": true },
            ],
            "ports": [
                { "name": "dns", "protocol": "UDP", "containerPort": DNS_PORT },
                { "name": "dns-tcp", "protocol": "TCP", "containerPort": DNS_PORT },
            ],
            "resources": { "requests": { "cpu": "50m", "memory": "70Mi" } },
            "readinessProbe": { "httpGet": { "path": "/ready", "port": 8181 }, "periodSeconds": 10, "timeoutSeconds": 15 },
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "capabilities": { "drop": ["ALL"] },
                "readOnlyRootFilesystem": true,
                "runAsUser": 65534,
            },
        }],
        "volumes": [{}, { "name": "config", "configMap": { "name": NAME } }, { "name": "upstream", "hostPath": upstream }],
    });
    let rules = json!({ "rules": [
        { "apiGroups": [""], "resources": ["endpoints", "namespaces", "pods", "services"], "verbs": ["list", "watch"] },
        { "apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"] },
    ] });
    let port = |name: &str, protocol: &str| json!({ "name": name, "protocol": protocol, "port": DNS_PORT });
    let service = json!({
        "metadata": { "labels": { "k8s-app": APP } },
        "spec": {
            "clusterIP": spec.ranges.dns(),
            "selector": { "k8s-app": APP },
            "ports": [port("dns", "UDP"), port("dns-tcp", "TCP")],
        },
    });
    let parts = vec![
        object(RBAC, "ClusterRole", ROLE, rules),
        namespaced("v1", "ConfigMap", NAME, json!({ "data": { "Corefile": corefile } })),
        namespaced("v1", "Service", APP, service),
    ];
    [parts, daemon(NAME, APP, ROLE, pod)].concat()
}

/// A DaemonSet for one of the host's programs.
fn daemon(name: &str, app: &str, role: &str, pod: Value) -> Vec<Value> {
    daemon_set(name, app, role, merged(host_program(name), pod))
}

/// With a service account that has `role`. No taint holds it back, so it runs before a cloud has initialised the node.
pub(super) fn daemon_set(name: &str, app: &str, role: &str, pod: Value) -> Vec<Value> {
    let labels = json!({ "k8s-app": app });
    let common = json!({ "serviceAccountName": name, "tolerations": [{ "operator": "Exists" }] });
    let pod = merged(common, pod);
    let set = json!({ "spec": {
        "selector": { "matchLabels": labels },
        "template": { "metadata": { "labels": labels }, "spec": pod },
    } });
    vec![
        namespaced("v1", "ServiceAccount", name, json!({})),
        binding(&format!("cairn:{name}"), role, account(name)),
        namespaced("apps/v1", "DaemonSet", name, set),
    ]
}

pub(super) fn account(name: &str) -> Value {
    json!({ "kind": "ServiceAccount", "name": name, "namespace": NAMESPACE })
}

pub(super) fn binding(name: &str, role: &str, subject: Value) -> Value {
    let role = json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role });
    object(RBAC, "ClusterRoleBinding", name, json!({ "roleRef": role, "subjects": [subject] }))
}

pub(super) fn namespaced(api_version: &str, kind: &str, name: &str, body: Value) -> Value {
    merged(object(api_version, kind, name, body), json!({ "metadata": { "namespace": NAMESPACE } }))
}

pub(super) fn object(api_version: &str, kind: &str, name: &str, body: Value) -> Value {
    merged(json!({ "apiVersion": api_version, "kind": kind, "metadata": { "name": name } }), body)
}
