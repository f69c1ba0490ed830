//! What Cairn adds to kubeadm's API server.

use anyhow::Result;
use cairn_model::{ClusterSpec, ports};
use cairn_os::files;
use serde_json::{Value, json};

use super::kubelet::NODES_GROUP;
use super::{Paths, audit, client, kms};

const ADMISSION: &str = "admission.json";
const AUTHORIZATION: &str = "authorization.json";
const AUTHORIZER_KUBECONFIG: &str = "authorizer.json";
const ENCRYPTION: &str = "encryption.json";

pub fn flags(paths: &Paths, spec: &ClusterSpec) -> Vec<(&'static str, String)> {
    // With `externalIPs` a Service takes the traffic to any address. Kubernetes' own tests use them.
    let plugins = if spec.conformance { "NodeRestriction" } else { "NodeRestriction,DenyServiceExternalIPs" };
    let file = |name: &str| paths.control_plane().join(name).display().to_string();
    let mut flags = vec![
        ("admission-control-config-file", file(ADMISSION)),
        ("authorization-config", file(AUTHORIZATION)),
        ("enable-admission-plugins", plugins.into()),
        ("enable-bootstrap-token-auth", "false".into()),
        ("encryption-provider-config", file(ENCRYPTION)),
        ("kubelet-certificate-authority", paths.pki("ca.crt").display().to_string()),
        // The mesh address, which is all that a kubelet's certificate names.
        ("kubelet-preferred-address-types", "InternalIP".into()),
        ("profiling", "false".into()),
    ];
    flags.extend(audit::flags(paths));
    flags
}

/// Writes the files that the flags name.
pub fn write_files(paths: &Paths, spec: &ClusterSpec) -> Result<()> {
    audit::write_files(paths)?;
    let authorizer = json!({ "server": format!("http://{}", client::loopback(ports::AUTHORIZER)) });
    let contents = [
        (ADMISSION, admission(spec)),
        (AUTHORIZATION, authorization(paths)),
        (AUTHORIZER_KUBECONFIG, client::one_context("cairn", authorizer, json!({}))),
        (ENCRYPTION, kms::configuration(paths)),
    ];
    contents
        .iter()
        .try_for_each(|(name, value)| files::write(&paths.control_plane().join(name), value.to_string(), files::PUBLIC))
}

fn admission(spec: &ClusterSpec) -> Value {
    let level = if spec.conformance { "privileged" } else { "baseline" };
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{
            "name": "PodSecurity",
            "configuration": {
                "apiVersion": "pod-security.admission.config.k8s.io/v1",
                "kind": "PodSecurityConfiguration",
                "defaults": { "enforce": level, "warn": level },
                "exemptions": { "namespaces": ["kube-system"] },
            },
        }],
    })
}

/// Kubernetes cannot revoke a certificate, so the agent is asked first about each request of a kubelet,
/// an operator or the owner.
fn authorization(paths: &Paths) -> Value {
    let operator = super::operators::PREFIX;
    let by_group = format!("request.groups.exists(g, g == '{NODES_GROUP}' || g.startsWith('{operator}'))");
    let revocable = format!("request.user == '{}' || {by_group}", client::OWNER_USER);
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AuthorizationConfiguration",
        "authorizers": [
            {
                "type": "Webhook",
                "name": "cairn",
                "webhook": {
                    "timeout": "10s",
                    // As good as no cache, so that a removal holds at once.
                    "authorizedTTL": "1ms",
                    "unauthorizedTTL": "1ms",
                    "subjectAccessReviewVersion": "v1",
                    "matchConditionSubjectAccessReviewVersion": "v1",
                    "failurePolicy": "Deny",
                    "connectionInfo": {
                        "type": "KubeConfigFile",
                        "kubeConfigFile": paths.control_plane().join(AUTHORIZER_KUBECONFIG),
                    },
                    "matchConditions": [{ "expression": revocable }],
                },
            },
            { "type": "Node", "name": "node" },
            { "type": "RBAC", "name": "rbac" },
        ],
    })
}
