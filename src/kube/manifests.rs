//! Applies the owner's manifests, once for each content, and keeps the outcome where every control plane finds it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use cairn_model::settings::Object;
use cairn_model::{Digest, Settings, text};
use kube::Client;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::addons::NAMESPACE;
use super::objects::{self, Fence};

/// A ConfigMap with the `digest` of the manifests that were last tried, and their `problem`.
const OUTCOME: &str = "cairn-manifests";
/// Not the add-ons' manager, whose fields a partial object would otherwise remove.
const MANAGER: &str = "cairn-manifests";
/// Above the 30 seconds that a webhook may take.
const REQUEST_LIMIT: Duration = Duration::from_secs(40);

/// One set of manifests on its way into the cluster.
pub struct Rollout {
    digest: String,
    pending: Vec<Object>,
}

/// Keeps the API server's answer apart, since it may quote a Secret.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Kube(#[from] kube::Error),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl Rollout {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self { digest: digest(settings), pending: settings.objects()? })
    }

    /// Tries each object that is not in yet. One that lacks its namespace or its definition gets in on a later try.
    pub async fn advance(&mut self, client: &Client, fence: &Fence) -> Result<()> {
        let recorded = outcome(client, &self.digest).await?;
        if recorded.as_deref() == Some("") {
            return Ok(());
        }
        let (mut causes, mut index) = (Vec::new(), 0);
        while let Some(object) = self.pending.get(index) {
            if let Err(error) = apply(client, object, fence).await {
                causes.push(format!("{} {}: {}", object.kind, text::one_line(&object.name), explain(object, error)));
                index += 1;
            } else {
                self.pending.remove(index);
            }
        }
        let problem = match causes.as_slice() {
            [] => String::new(),
            [only] => only.clone(),
            [first, rest @ ..] => format!("{first}; and {} more", rest.len()),
        };
        if recorded.as_ref() != Some(&problem) {
            let body = json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": { "name": OUTCOME },
                "data": { "digest": self.digest, "problem": problem },
            });
            send(client, &outcome_path(), &body, fence).await?;
        }
        if !problem.is_empty() {
            bail!(problem);
        }
        Ok(())
    }
}

/// Why the manifests are not all in force. It is empty if they are.
pub async fn problem(client: &Client, settings: &Settings) -> Result<String> {
    if settings.manifests.is_empty() {
        return Ok(String::new());
    }
    Ok(outcome(client, &digest(settings)).await?.unwrap_or_else(|| "the leader has yet to try them".into()))
}

fn digest(settings: &Settings) -> String {
    Digest::of(settings.manifests.iter().map(|name| settings.files.get(name)).collect::<String>()).to_string()
}

fn outcome_path() -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/configmaps/{OUTCOME}")
}

async fn outcome(client: &Client, digest: &str) -> Result<Option<String>> {
    let map = get(client, &outcome_path()).await?;
    Ok((map["data"]["digest"] == digest).then(|| map["data"]["problem"].as_str().unwrap_or_default().to_owned()))
}

async fn apply(client: &Client, object: &Object, fence: &Fence) -> Result<(), Failure> {
    let Object { api_version, kind, namespace, name, body } = object;
    let group = format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" });
    let served = get(client, &group).await?;
    let is_its = |resource: &&Value| {
        resource["kind"] == kind.as_str() && resource["name"].as_str().is_some_and(|name| !name.contains('/'))
    };
    let resource = served["resources"].as_array().and_then(|all| all.iter().find(is_its));
    let resource = resource.with_context(|| format!("the cluster has no such kind in {api_version}"))?;
    let scope = match resource["namespaced"].as_bool() {
        Some(true) => format!("/namespaces/{}", namespace.as_deref().unwrap_or("default")),
        _ => String::new(),
    };
    let plural = resource["name"].as_str().unwrap_or_default();
    let name = utf8_percent_encode(name, NON_ALPHANUMERIC);
    send(client, &format!("{group}{scope}/{plural}/{name}"), body, fence).await
}

/// Null where there is nothing.
async fn get(client: &Client, path: &str) -> Result<Value, Failure> {
    Ok(timeout(REQUEST_LIMIT, objects::get(client, path)).await.map_err(|_| anyhow!("no answer"))??)
}

async fn send(client: &Client, path: &str, body: &Value, fence: &Fence) -> Result<(), Failure> {
    let request = http::Request::patch(format!("{path}?fieldManager={MANAGER}&force=true&fieldValidation=Strict"));
    let request = request.header("content-type", "application/apply-patch+yaml").body(body.to_string().into_bytes());
    let request = request.context("the path is not valid")?;
    fence().await?;
    timeout(REQUEST_LIMIT, client.request_text(request)).await.map_err(|_| anyhow!("no answer"))??;
    Ok(())
}

fn explain(object: &Object, error: Failure) -> String {
    match error {
        // The API server may quote a value that it refuses.
        Failure::Kube(kube::Error::Api(status)) if object.kind == "Secret" && status.code != 404 => {
            format!("refused with status {}; `kubectl apply --server-side` shows why", status.code)
        }
        Failure::Kube(kube::Error::Api(status)) => text::one_line(&status.message),
        other => text::one_line(&format!("{:#}", anyhow!(other))),
    }
}
