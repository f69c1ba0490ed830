//! Asks a container registry which digest a tag stands for, with the mirrors, logins and authorities of `[settings]`.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_model::{Digest, ImageName, Settings, der};
use http::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::http::{Client, Reply, Request, Retry};

/// Without the first two, a registry would pick one architecture's manifest.
const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json";
/// containerd's limit.
const MAX_MANIFEST_BYTES: usize = 4 << 20;
/// Redirects and logins, for one manifest.
const MAX_REQUESTS: usize = 10;
const DOCKER_HUB_SERVER: &str = "registry-1.docker.io";

/// Asks as a node does: each mirror in order, and then the registry itself.
pub async fn digest_of(image: &ImageName, settings: &Settings) -> Result<Digest> {
    let ImageName { registry, repository, tag, .. } = image;
    let path = format!("{repository}/manifests/{}", tag.as_deref().unwrap_or("latest"));
    let mut urls = Vec::new();
    for mirror in settings.registries.get(registry).iter().flat_map(|registry| &registry.mirrors) {
        let default_path = if mirror.split('/').nth(3).is_none() { "/v2" } else { "" };
        urls.push(format!("{mirror}{default_path}/{path}?ns={registry}"));
    }
    let server = if registry == ImageName::DOCKER_HUB { DOCKER_HUB_SERVER } else { registry };
    urls.push(format!("https://{server}/v2/{path}"));

    let mut failures = Vec::new();
    for url in urls {
        let host = host_of(&url).to_owned();
        match manifest(url, repository, settings).await {
            // Of the bytes themselves, since that is what a node checks.
            Ok(manifest) => return Ok(Digest::of(manifest)),
            Err(error) => failures.push(format!("{host}: {error:#}")),
        }
    }
    bail!(failures.join("; "))
}

async fn manifest(mut url: String, repository: &str, settings: &Settings) -> Result<Vec<u8>> {
    let mut authorization = None;
    for _ in 0..MAX_REQUESTS {
        let reply = get(&url, authorization.as_deref(), settings).await?;
        if let Some(location) = reply.header("location").filter(|_| reply.status.is_redirection()) {
            let is_relative = location.starts_with('/');
            url = if is_relative { format!("https://{}{location}", host_of(&url)) } else { location.to_owned() };
            // What one server was to see is not for the next.
            authorization = None;
        } else if reply.status == StatusCode::UNAUTHORIZED && authorization.is_none() {
            let challenge = reply.header("www-authenticate").unwrap_or_default();
            authorization = Some(answer(challenge, host_of(&url), repository, settings).await?);
        } else {
            let body = reply.success()?.body;
            let is_manifest = serde_json::from_slice::<Value>(&body).is_ok_and(|json| json["schemaVersion"] == 2);
            ensure!(is_manifest, "the reply is not an image's manifest");
            return Ok(body);
        }
    }
    bail!("there is no manifest after the limit of {MAX_REQUESTS} requests")
}

/// The `Authorization` that `host` asks for: its login, or a token, which public registries give to anyone.
async fn answer(challenge: &str, host: &str, repository: &str, settings: &Settings) -> Result<String> {
    let login = login(host, settings);
    let Some(realm) = parameter(challenge, "realm").filter(|_| challenge.to_lowercase().starts_with("bearer ")) else {
        return login.context("it wants a login; give one in settings.registries");
    };
    let service = utf8_percent_encode(parameter(challenge, "service").unwrap_or_default(), NON_ALPHANUMERIC);
    let scope = parameter(challenge, "scope").map_or_else(|| format!("repository:{repository}:pull"), str::to_owned);
    let mark = if realm.contains('?') { '&' } else { '?' };
    let url = format!("{realm}{mark}service={service}&scope={}", utf8_percent_encode(&scope, NON_ALPHANUMERIC));
    let reply = get(&url, login.as_deref(), settings).await?.success().context("it gave no token")?;
    let granted: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    let token = granted["token"].as_str().or(granted["access_token"].as_str()).context("it gave no token")?;
    Ok(format!("Bearer {token}"))
}

fn login(host: &str, settings: &Settings) -> Option<String> {
    let registry = settings.registries.get(if host == DOCKER_HUB_SERVER { ImageName::DOCKER_HUB } else { host })?;
    let (user, password) = (registry.username.as_ref()?, settings.files.get(registry.password_file.as_ref()?));
    Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

async fn get(url: &str, authorization: Option<&str>, settings: &Settings) -> Result<Reply> {
    ensure!(url.starts_with("https://"), "it points to a server without TLS, where the network could choose the image");
    let mut request = Request::get(url).header("accept", MANIFESTS);
    request.headers.extend(authorization.map(|value| ("authorization".to_owned(), value.to_owned())));
    for name in &settings.ca_files {
        request.authorities.extend(der::certificates(settings.files.get(name).as_bytes())?);
    }
    let client = Client { max_reply_bytes: MAX_MANIFEST_BYTES, ..Client::default() };
    client.send_retrying(&request, Retry { tries: 2, ..Retry::default() }, Reply::is_transient).await
}

fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    challenge.split_once(&format!("{name}=\""))?.1.split('"').next()
}

fn host_of(url: &str) -> &str {
    url.split('/').nth(2).unwrap_or_default()
}
