//! Kubeconfigs, and the agent's own client.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_model::ports;
use kube::Client;
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use zeroize::Zeroizing;

use super::Paths;
use super::pki::{Certified, Pki, Subject};

/// Bound to `cluster-admin` by an add-on. Unlike `system:masters`, it is subject to authorization.
pub(super) const ADMIN_GROUP: &str = "cairn:admins";
pub(super) const OWNER_USER: &str = "cairn:owner";

/// A busy API server may take this long to say that it is ready.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// A kubeconfig, as the JSON subset of YAML.
pub fn kubeconfig(name: &str, endpoint: &str, ca: &str, user: &Certified) -> Zeroizing<String> {
    let data = |pem: &str| BASE64_STANDARD.encode(pem);
    let cluster = json!({ "server": format!("https://{endpoint}"), "certificate-authority-data": data(ca) });
    let user = json!({ "client-certificate-data": data(&user.certificate), "client-key-data": data(&user.key) });
    format!("{:#}\n", one_context(name, cluster, user)).into()
}

pub(super) fn one_context(name: &str, cluster: Value, user: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": name, "cluster": cluster }],
        "users": [{ "name": name, "user": user }],
        "contexts": [{ "name": name, "context": { "cluster": name, "user": name } }],
        "current-context": name,
    })
}

pub fn loopback(port: u16) -> String {
    format!("{}:{port}", Ipv4Addr::LOCALHOST)
}

/// A client of this control plane's own API server. It connects on first use.
pub async fn local(pki: &Pki) -> Result<Client> {
    let user = pki.kubernetes.issue(&Subject::agent("system:masters"))?;
    let text = kubeconfig("local", &loopback(ports::KUBERNETES_API), pki.kubernetes.certificate(), &user);
    from_kubeconfig(text.as_bytes()).await
}

/// A client with the kubelet's identity.
pub async fn as_kubelet(paths: &Paths) -> Result<Client> {
    from_kubeconfig(&Zeroizing::new(std::fs::read(paths.kubelet_kubeconfig())?)).await
}

async fn from_kubeconfig(text: &[u8]) -> Result<Client> {
    let config: Kubeconfig = serde_json::from_slice(text)?;
    let mut config = Config::from_custom_kubeconfig(config, &KubeConfigOptions::default()).await?;
    // It would repeat a refused eviction for minutes, and a leader's write long after its fence was checked.
    config.default_retry = false;
    Ok(config.try_into()?)
}

pub async fn check_ready(client: &Client) -> Result<()> {
    let request = http::Request::get("/readyz").body(Vec::new())?;
    tokio::time::timeout(PROBE_TIMEOUT, client.request_text(request))
        .await
        .context("the API server does not answer")??;
    Ok(())
}
