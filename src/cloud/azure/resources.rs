//! Azure Resource Manager, under the VM's managed identity and within its resource group.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use cairn_model::{Instance, Tag};
use http::{Method, Uri};
use serde::Deserialize;
use serde_json::json;

use crate::Metadata;
use crate::http::Request;
use crate::wire::{Token, all_pages, escape, from_json};

const MACHINES: &str = "providers/Microsoft.Compute/virtualMachines?api-version=2024-07-01";
const SCALE_SETS: &str = "providers/Microsoft.Compute/virtualMachineScaleSets?api-version=2024-07-01";
const INTERFACES: &str = "providers/Microsoft.Network/networkInterfaces?api-version=2024-05-01";
const SCALE_SET_INTERFACES: &str = "networkInterfaces?api-version=2018-10-01";
const TAGS: &str = "providers/Microsoft.Resources/tags/default?api-version=2021-04-01";
const MAX_SCALE_SETS: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    value: Vec<Resource>,
    next_link: Option<String>,
}

/// What is needed of a VM, a scale set, an interface or one of its addresses.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Resource {
    id: String,
    tags: Option<BTreeMap<String, String>>,
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Properties {
    orchestration_mode: Option<String>,
    virtual_machine: Option<Box<Resource>>,
    primary: Option<bool>,
    ip_configurations: Vec<Resource>,
    #[serde(rename = "privateIPAddress")]
    address: Option<String>,
}

pub async fn addresses_tagged(metadata: &Metadata, own: &Instance, tag: &Tag) -> Result<Vec<Ipv4Addr>> {
    let group = resource_id(own)?.split('/').take(5).collect::<Vec<_>>().join("/");
    let bearer = bearer(metadata).await?;
    let mut machines = list(metadata, &bearer, format!("{group}/{MACHINES}")).await?;
    machines.retain(|machine| machine.has(tag));
    let mut interfaces = Vec::new();
    if !machines.is_empty() {
        interfaces = list(metadata, &bearer, format!("{group}/{INTERFACES}")).await?;
        interfaces.retain(|interface| {
            let owner = interface.properties.virtual_machine.as_ref();
            owner.is_some_and(|owner| machines.iter().any(|machine| machine.id.eq_ignore_ascii_case(&owner.id)))
        });
    }
    // The VMs of a flexible set are among those above. A uniform set keeps its own.
    let mut sets = list(metadata, &bearer, format!("{group}/{SCALE_SETS}")).await?;
    sets.retain(|set| set.has(tag) && set.properties.orchestration_mode.as_deref() != Some("Flexible"));
    sets.truncate(MAX_SCALE_SETS);
    for set in sets {
        interfaces.extend(list(metadata, &bearer, format!("{}/{SCALE_SET_INTERFACES}", set.id)).await?);
    }
    Ok(interfaces.iter().filter_map(Resource::primary_address).collect())
}

pub async fn set_tag(metadata: &Metadata, own: &Instance, tag: &Tag) -> Result<()> {
    let id = resource_id(own)?;
    let in_uniform_set = id.to_ascii_lowercase().contains("/virtualmachinescalesets/");
    ensure!(!in_uniform_set, "a VM of a uniform scale set has only the set's tags; tag the set");
    let body = json!({ "operation": "Merge", "properties": { "tags": { tag.key(): tag.value() } } }).to_string();
    let request = Request::new(Method::PATCH, format!("{}{id}/{TAGS}", metadata.services.resource_manager));
    let request = request.header("authorization", bearer(metadata).await?).body("application/json", body);
    metadata.call(&request).await?.success().map(drop)
}

async fn list(metadata: &Metadata, bearer: &str, first: String) -> Result<Vec<Resource>> {
    let first = &first;
    all_pages(|link| async move {
        // Only the path of a link or an ID counts, so that no reply can send the token elsewhere.
        let link: Uri = link.as_ref().unwrap_or(first).parse().context("a link in the reply is not valid")?;
        let path = link.path_and_query().map(|path| path.as_str()).filter(|path| path.starts_with('/'));
        let url = format!("{}{}", metadata.services.resource_manager, path.context("a link in the reply has no path")?);
        let page: Page =
            from_json(&metadata.call(&Request::get(url).header("authorization", bearer)).await?.success()?.body)?;
        Ok((page.value, page.next_link))
    })
    .await
}

async fn bearer(metadata: &Metadata) -> Result<String> {
    let audience = escape(&format!("{}/", metadata.services.resource_manager));
    let path = format!("identity/oauth2/token?api-version=2018-02-01&resource={audience}");
    let token: Token = super::get(metadata, &path, "token of a managed identity").await?;
    Ok(format!("Bearer {}", token.access_token))
}

fn resource_id(own: &Instance) -> Result<&str> {
    own.provider_id.strip_prefix("azure://").filter(|id| id.starts_with('/')).context("the provider ID is not Azure's")
}

impl Resource {
    fn has(&self, tag: &Tag) -> bool {
        self.tags.iter().flatten().any(|(key, value)| key.eq_ignore_ascii_case(tag.key()) && value == tag.value())
    }

    /// A VM's only interface, or an interface's only address, need not be marked as primary.
    fn primary_address(&self) -> Option<Ipv4Addr> {
        let is_primary = |resource: &&Resource| resource.properties.primary != Some(false);
        let addresses = Some(self).filter(is_primary)?.properties.ip_configurations.iter();
        addresses.filter(is_primary).find_map(|address| address.properties.address.as_ref()?.parse().ok())
    }
}
