//! Whether pods can resolve the cluster's names.

use anyhow::{Context, Result, ensure};
use cairn_model::Ranges;
use cairn_os::resolver;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use kube::api::{Api, ListParams};

use super::addons::NAMESPACE;

const KNOWN_NAME: &str = "kubernetes.default.svc.cluster.local";

/// A pod's status may be from before a power cut, so CoreDNS is also asked, at the address that pods use.
///
/// Returns the names of the nodes whose kube-proxy is not ready, and whose pods may thus not reach that address.
pub async fn check(client: &Client, ranges: &Ranges) -> Result<Vec<String>> {
    let pods = |app: &str| {
        let params = ListParams::default().labels(&format!("k8s-app={app}"));
        async move { Api::<Pod>::namespaced(client.clone(), NAMESPACE).list(&params).await }
    };
    ensure!(pods("kube-dns").await?.iter().any(is_ready), "no pod of CoreDNS is ready");
    let found = resolver::ask_server(ranges.dns().into(), KNOWN_NAME).await.context("CoreDNS does not answer")?;
    ensure!(!found.is_empty(), "CoreDNS does not know {KNOWN_NAME}");
    let unready = pods("kube-proxy").await?.into_iter().filter(|pod| !is_ready(pod));
    Ok(unready.filter_map(|pod| pod.spec?.node_name).collect())
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
