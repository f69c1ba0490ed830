//! GCP's metadata server, and Compute Engine's list and labels.

use cairn_model::Digest;
use serde_json::json;

use super::{Asked, CREDENTIAL, Reply, World, page};

pub(super) fn answer(world: &mut World, asked: &Asked) -> Reply {
    if let Some(path) = asked.path.strip_prefix("/compute/v1/projects/demo-project/") {
        return if world.admits_bearer(asked) { compute(world, asked, path) } else { Reply::status(403) };
    }
    let reply = match asked.path.strip_prefix("/computeMetadata/v1/").unwrap_or_default() {
        _ if asked.header("metadata-flavor") != "Google" => Reply::status(403),
        "project/project-id" => Reply::ok("demo-project"),
        "instance/id" => Reply::ok(world.id.clone()),
        "instance/name" => Reply::ok(world.name.clone()),
        "instance/zone" => Reply::ok("projects/123456789012/zones/europe-west4-a"),
        "instance/network-interfaces/0/ip" => Reply::ok(world.address.to_string()),
        "instance/attributes/user-data" => world.user_data.clone().map_or(Reply::status(404), Reply::ok),
        "instance/service-accounts/default/token" => {
            Reply::json(json!({ "access_token": CREDENTIAL, "expires_in": 9 }))
        }
        _ => Reply::status(404),
    };
    reply.header("metadata-flavor", "Google")
}

fn compute(world: &mut World, asked: &Asked, path: &str) -> Reply {
    let fingerprint = Digest::of(format!("{:?}", world.tags)).to_string();
    match (asked.method.as_str(), path.strip_prefix(&format!("zones/europe-west4-a/instances/{}", world.name))) {
        ("GET", Some("")) => Reply::json(json!({ "labels": world.tags, "labelFingerprint": fingerprint })),
        ("POST", Some("/setLabels")) if asked.json()["labelFingerprint"] != fingerprint => Reply::status(412),
        ("POST", Some("/setLabels")) => {
            world.tags = serde_json::from_value(asked.json()["labels"].take()).unwrap();
            Reply::json(json!({ "kind": "compute#operation" }))
        }
        ("GET", None) if path == "aggregated/instances" => {
            let wanted = asked.query["filter"].replace([' ', '"'], "");
            let (instance, next) = page(world.instances.clone(), asked.query.get("pageToken"));
            let found = instance.filter(|(_, tag)| format!("labels.{tag}") == wanted);
            let found = found
                .map(|(address, _)| json!({ "status": "RUNNING", "networkInterfaces": [{ "networkIP": address }] }));
            let stopped = json!({ "status": "TERMINATED", "networkInterfaces": [{ "networkIP": "192.0.2.254" }] });
            let items = json!({
                "zones/europe-west4-a": { "instances": Vec::from_iter(found) },
                "zones/europe-west4-b": { "instances": [stopped] },
                "zones/europe-west4-c": { "warning": { "code": "NO_RESULTS_ON_PAGE" } },
            });
            Reply::json(json!({ "items": items, "nextPageToken": next }))
        }
        _ => Reply::status(404),
    }
}
