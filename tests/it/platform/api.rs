//! Listing and tagging instances.

use std::net::Ipv4Addr;

use cairn_model::{Cloud, NodeConfig, PublicKey, Tag};
use serde_json::json;

use super::{assert_error, start};
use crate::support::metadata::{CLOUDS, Reply};

fn tag() -> Tag {
    "role=boss".parse().unwrap()
}

fn host(number: u8) -> Ipv4Addr {
    [192, 0, 2, number].into()
}

#[tokio::test]
async fn every_page_is_read_and_only_the_tagged_count() {
    for cloud in CLOUDS {
        let server = start(cloud).await;
        let (client, own) = (server.client(), server.client().instance().await.unwrap());
        assert!(client.addresses_tagged(&own, &tag()).await.unwrap().is_empty());
        let instances = [(1, "role=hand"), (2, "rank=boss"), (3, "role=boss"), (4, "role=boss"), (6, "role=boss")];
        server.world().instances = instances.map(|(number, tag)| (host(number), tag.into())).into();
        server.world().instances.push((Ipv4Addr::LOCALHOST, "role=boss".into()));
        server.world().flaky = true;
        assert_eq!(client.addresses_tagged(&own, &tag()).await.unwrap(), [3, 4, 6].map(host), "{cloud:?}");

        server.world().flaky = false;
        server.world().instances = (1..=60).map(|number| (host(number), "role=boss".into())).collect();
        assert_error(client.addresses_tagged(&own, &tag()).await, "more than 20 pages");

        let list = ["POST /", "aggregated", "virtualMachines?"][cloud as usize];
        server.world().replies.insert(list, Reply::status(200));
        assert_error(client.addresses_tagged(&own, &tag()).await, "the reply is not");
    }
}

#[tokio::test]
async fn a_tag_is_added_to_the_others() {
    for cloud in CLOUDS {
        let server = start(cloud).await;
        let own = server.client().instance().await.unwrap();
        server.world().flaky = true;
        for _ in 0..2 {
            server.client().set_tag(&own, &tag()).await.unwrap();
            assert_eq!(json!(server.world().tags), json!({ "role": "boss", "team": "blue" }));
        }
    }
}

#[tokio::test]
async fn a_refusal_is_an_error_that_holds_no_credential() {
    for cloud in CLOUDS {
        let server = start(cloud).await;
        let (client, own) = (server.client(), server.client().instance().await.unwrap());
        server.world().permitted = false;
        let mut errors = assert_error(client.addresses_tagged(&own, &tag()).await, "403");
        errors += &assert_error(client.set_tag(&own, &tag()).await, "403");
        let path = ["credentials/node", "default/token", "oauth2/token"][cloud as usize];
        server
            .world()
            .replies
            .insert(path, Reply::json(json!("secret-of-the-role")).header("metadata-flavor", "Google"));
        errors += &assert_error(client.set_tag(&own, &tag()).await, "not as expected");
        assert!(!errors.contains("secret"), "{errors}");
    }
}

#[tokio::test]
async fn azures_token_does_not_follow_a_link_to_another_server() {
    let (server, other) = (start(Cloud::Azure).await, start(Cloud::Azure).await);
    let own = server.client().instance().await.unwrap();
    let link = format!("{}/second", other.services().resource_manager);
    server.world().replies.insert("virtualMachines?", Reply::json(json!({ "value": [], "nextLink": link })));
    server.world().replies.insert("/second", Reply::json(json!({ "value": [] })));
    assert!(server.client().addresses_tagged(&own, &tag()).await.unwrap().is_empty());
    assert!(other.world().requests.is_empty());
}

#[test]
fn a_join_needs_endpoints_or_a_plain_tag() {
    let parse = |rest: &str| {
        let cluster = "1".repeat(2 * size_of::<cairn_model::ClusterId>());
        let text = format!("owner_key = '{}'\n[join]\ncluster_id = '{cluster}'\n{rest}", PublicKey([7; 32]));
        NodeConfig::parse(text.as_bytes())
    };
    assert_eq!(parse("tag = 'role=boss'").unwrap().join.unwrap().tag, Some(tag()));
    assert!(parse("").unwrap_err().0.contains("endpoints"));
    for text in ["role", "=a", "a=", "1a=b", "A=b", "a=b\" OR x", "a=*", &format!("a={}", "b".repeat(64))] {
        assert!(parse(&format!("tag = '{text}'")).unwrap_err().0.contains("not a tag"), "{text}");
    }
}
