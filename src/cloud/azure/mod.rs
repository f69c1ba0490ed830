//! Azure's instance metadata service.

mod ready;
mod resources;

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cairn_model::{Cloud, Instance};
use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::http::Request;
use super::metadata::{optional, required};
use super::wire::{from_base64, from_json};
use super::{AmdCertificates, Metadata};
pub use ready::report_ready;
pub use resources::{addresses_tagged, set_tag};

const API_VERSION: &str = "api-version=2021-02-01";

#[derive(Deserialize)]
struct Description {
    compute: Compute,
    network: Network,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Compute {
    vm_id: String,
    name: String,
    location: String,
    resource_id: String,
    #[serde(default)]
    zone: String,
    #[serde(default)]
    vm_scale_set_name: String,
    #[serde(default)]
    os_profile: OsProfile,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OsProfile {
    computer_name: String,
}

#[derive(Deserialize)]
struct Network {
    interface: Vec<Interface>,
}

#[derive(Deserialize)]
struct Interface {
    ipv4: Addresses,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Addresses {
    ip_address: Vec<Address>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Address {
    private_ip_address: Ipv4Addr,
}

pub async fn instance(metadata: &Metadata) -> Result<Instance> {
    let Description { compute, network } = get(metadata, &format!("instance?{API_VERSION}"), "instance").await?;
    let address = network.interface.first().and_then(|interface| interface.ipv4.ip_address.first());
    let address = address.context("the metadata service knows no address of this VM")?.private_ip_address;
    // The controller manager finds a scale set's VM by its computer name, and any other by its own.
    let by_own_name = compute.vm_scale_set_name.is_empty() || compute.os_profile.computer_name.is_empty();
    let name = if by_own_name { compute.name } else { compute.os_profile.computer_name };
    let region = compute.location.to_ascii_lowercase();
    let zone = if compute.zone.is_empty() { String::new() } else { format!("{region}-{}", compute.zone) };
    // It also writes the subscription and the resource group in lower case.
    let parts = compute.resource_id.split('/').enumerate();
    let parts = parts.map(|(at, part)| if at == 2 || at == 4 { part.to_ascii_lowercase() } else { part.to_owned() });
    let provider_id = format!("azure://{}", parts.collect::<Vec<_>>().join("/"));
    Ok(Instance { cloud: Cloud::Azure, id: compute.vm_id, name, region, zone, provider_id, address })
}

pub async fn user_data(metadata: &Metadata) -> Result<Option<Vec<u8>>> {
    let path = format!("metadata/instance/compute/userData?{API_VERSION}&format=text");
    optional(metadata.ask(&request(metadata, Method::GET, &path)).await?)?.as_deref().map(from_base64).transpose()
}

pub async fn identity_document(metadata: &Metadata) -> Result<Vec<u8>> {
    #[derive(Deserialize)]
    struct Attested {
        signature: String,
    }
    let attested: Attested = get(metadata, &format!("attested/document?{API_VERSION}"), "attested document").await?;
    ensure!(!attested.signature.is_empty(), "it is empty");
    from_base64(attested.signature.as_bytes())
}

pub async fn amd_certificates(metadata: &Metadata) -> Result<AmdCertificates> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Certification {
        vcek_cert: String,
        certificate_chain: String,
    }
    let found: Certification = get(metadata, "THIM/amd/certification", "certificates").await?;
    let vcek = pem::parse(found.vcek_cert).context("the VCEK is not PEM")?.into_contents();
    let chain = pem::parse_many(found.certificate_chain).context("the chain is not PEM")?;
    Ok(AmdCertificates { vcek, chain: chain.into_iter().map(pem::Pem::into_contents).collect() })
}

pub async fn td_quote(metadata: &Metadata, td_report: &[u8]) -> Result<Vec<u8>> {
    #[derive(Deserialize)]
    struct Quoted {
        quote: String,
    }
    let body = json!({ "report": URL_SAFE_NO_PAD.encode(td_report) }).to_string();
    let reply = metadata.ask(&request(metadata, Method::POST, "acc/tdquote").body("application/json", body)).await?;
    let quoted: Quoted = from_json(&required(reply, "quote")?)?;
    ensure!(!quoted.quote.is_empty(), "it is empty");
    URL_SAFE_NO_PAD.decode(quoted.quote.trim_end_matches('=')).context("the quote is not base64url")
}

async fn get<T: DeserializeOwned>(metadata: &Metadata, path: &str, name: &str) -> Result<T> {
    from_json(&required(metadata.ask(&request(metadata, Method::GET, &format!("metadata/{path}"))).await?, name)?)
}

fn request(metadata: &Metadata, method: Method, path: &str) -> Request {
    Request::new(method, format!("{}/{path}", metadata.services.metadata)).header("metadata", "true")
}
