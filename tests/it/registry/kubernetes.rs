//! Each test has an API server with the flags that a control plane gives it. No kubelet or controller runs.

mod tenancy;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use cairn_kube::joining_node::{self, COMPONENTS_ANNOTATION};
use cairn_kube::pki::{Certified, Pki, Subject};
use cairn_kube::{Fence, Paths, addons, api_server, authorizer, client, kms, nodes};
use cairn_model::{ClusterSecrets, ClusterSpec, Components, Digest, NodeName, Ranges, ports};
use cairn_registry::now;
use futures::FutureExt;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Client, Config, ResourceExt};
use serde_json::{from_value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::lab::{id, until};
use crate::support::netns::{Network, PATIENCE};
use crate::support::servers;

const COMPONENTS: Digest = Digest([7; 32]);
/// Less than the controller's periodic check, so that only an event can explain what happens within it.
const BEFORE_RECHECK: Duration = Duration::from_secs(25);

/// Like [`with_api_server`], with the add-ons in place.
fn with_add_ons<F: Future<Output = ()> + Send>(test: impl FnOnce(Client, ClusterSpec, Pki) -> F + Send) {
    with_api_server(|client, spec, pki| async move {
        addons::apply(&client, &spec).await.unwrap();
        await_joining_nodes(&client).await;
        test(client, spec, pki).await;
    });
}

/// Runs `test` on the host of a new API server and its etcd.
pub fn with_api_server<F: Future<Output = ()> + Send>(test: impl FnOnce(Client, ClusterSpec, Pki) -> F + Send) {
    let (folder, pki, network) = (tempfile::tempdir().unwrap(), Pki::generate().unwrap(), Network::new());
    let (root, address) = (folder.path(), Ipv4Addr::new(10, 64, 0, 1));
    let host = network.host(&format!("{address}/16"));
    let spec = ClusterSpec {
        name: "test".parse().unwrap(),
        endpoint: address.to_string().parse().unwrap(),
        api_server_sans: Vec::new(),
        conformance: false,
        control_plane_namespaces: Vec::new(),
        unlock: Default::default(),
        ranges: Ranges::default(),
        kubernetes: Components {
            version: cairn_image::go::Release::default().kubernetes.into(),
            components: Default::default(),
        },
        cloud: None,
        settings: Default::default(),
        traffic: Default::default(),
    };
    let paths = Paths::under(root);
    api_server::write_files(&paths, &spec).unwrap();
    let flags: Vec<_> =
        api_server::flags(&paths, &spec).iter().map(|(name, value)| format!("--{name}={value}")).collect();
    let listener = host.block_on(async { kms::listen(&paths).unwrap() });
    let secrets = ClusterSecrets::random();
    host.spawn(kms::serve(listener, move |epoch| secrets.kms_key(epoch), || async { 0 }.boxed()));
    let _etcd = servers::etcd(&host, root, &pki, "etcd", address, &[]);
    let _api_server = servers::api_server(&host, root, &pki, address, &flags);
    host.block_on(async {
        let client = &client::local(&pki).await.unwrap();
        until("the API server is ready", || async { client::check_ready(client).await.is_ok() }).await;
        test(client.clone(), spec, pki).await;
    });
}

#[test]
fn add_ons_are_accepted_and_repeatable() {
    with_api_server(|client, spec, _| async move {
        let client = &client;
        let spec = &spec;
        let mut versions = Vec::new();
        for _ in 0..2 {
            addons::apply(client, spec).await.unwrap();
            let sets = Api::<DaemonSet>::all(client.clone()).list(&Default::default()).await.unwrap();
            versions.push(sets.iter().map(|set| (set.name_any(), set.resource_version())).collect::<Vec<_>>());
        }
        assert_eq!((versions[0].len(), &versions[0]), (2, &versions[1]));
        await_joining_nodes(client).await;
    });
}

#[test]
fn a_failing_fence_stops_every_write() {
    with_add_ons(|client, _, _| async move {
        let client = &client;
        create_node(client, "present").await;
        announce(client, "present", None).await;
        announce(client, "overdue", Some(now() - 1)).await;
        let (fence, asked) = fence(|_| async { bail!("deposed") });
        controlled(client, fence, until("both were tried again", || async { asked.load(Ordering::SeqCst) >= 4 })).await;
        assert_eq!(annotation(client, "present").await, None);
        assert!(is_joining(client, "present").await && is_joining(client, "overdue").await);
        for name in ["present", "overdue"] {
            joining(client).delete(name, &DeleteParams::default()).await.unwrap();
        }
    });
}

#[test]
fn a_conflict_is_retried() {
    with_add_ons(|client, _, _| async move {
        let client = &client;
        create_node(client, "busy").await;
        announce(client, "busy", None).await;
        let nodes = Api::<Node>::all(client.clone());
        // The fence is asked between the controller's read and its write.
        let (fence, _) = fence(move |call| {
            let nodes = nodes.clone();
            async move {
                if call < 2 {
                    let label = Patch::Merge(json!({ "metadata": { "labels": { "call": call.to_string() } } }));
                    let node = nodes.patch("busy", &PatchParams::default(), &label).await?;
                    assert!(!node.annotations().contains_key(COMPONENTS_ANNOTATION), "a stale write went through");
                }
                Ok(())
            }
        });
        controlled(client, fence, gone(client, "busy")).await;
        assert_eq!(annotation(client, "busy").await, Some(COMPONENTS.to_string()));
    });
}

#[test]
fn a_joining_node_ends_with_its_node_or_its_deadline() {
    with_add_ons(|client, _, _| async move {
        let client = &client;
        announce(client, "awaited", Some(now() - 1)).await;
        announce(client, "awaited", Some(now() + 3600)).await;
        announce(client, "patient", None).await;
        let deadline = now() + 3;
        announce(client, "late", Some(deadline)).await;
        let scenario = async {
            gone(client, "late").await;
            assert!(now() >= deadline);
            // Time for the controller to have seen the other two, and to have gone to sleep.
            sleep(Duration::from_secs(1)).await;
            assert!(is_joining(client, "awaited").await);
            create_node(client, "awaited").await;
            gone(client, "awaited").await;
        };
        let finished = timeout(BEFORE_RECHECK, controlled(client, fence(|_| async { Ok(()) }).0, scenario)).await;
        finished.expect("the controller was not woken");
        assert_eq!(annotation(client, "awaited").await, Some(COMPONENTS.to_string()));
        assert!(is_joining(client, "patient").await);
    });
}

#[test]
fn a_drain_evicts_what_it_may() {
    with_add_ons(|client, _, _| async move {
        let client = &client;
        let pods = &Api::<Pod>::namespaced(client.clone(), "default");
        let account = from_value(json!({ "metadata": { "name": "default" } })).unwrap();
        Api::<ServiceAccount>::namespaced(client.clone(), "default")
            .create(&Default::default(), &account)
            .await
            .unwrap();
        create_node(client, "drained").await;
        let owner =
            json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "set", "uid": "1", "controller": true });
        for (node, metadata) in [
            ("drained", json!({ "name": "daemon", "ownerReferences": [owner] })),
            ("drained", json!({ "name": "guarded", "labels": { "app": "guarded" } })),
            ("drained", json!({ "name": "mirror", "annotations": { "kubernetes.io/config.mirror": "1" } })),
            ("drained", json!({ "name": "plain" })),
            ("another", json!({ "name": "elsewhere" })),
        ] {
            let spec = json!({ "nodeName": node, "containers": [{ "name": "main", "image": "cairn.invalid/none" }] });
            let pod = from_value(json!({ "metadata": metadata, "spec": spec })).unwrap();
            let name = pods.create(&Default::default(), &pod).await.unwrap().name_any();
            let running =
                json!({ "status": { "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] } });
            pods.patch_status(&name, &PatchParams::default(), &Patch::Merge(running)).await.unwrap();
        }
        let budgets = Api::<PodDisruptionBudget>::namespaced(client.clone(), "default");
        let spec = json!({ "minAvailable": 1, "selector": { "matchLabels": { "app": "guarded" } } });
        let budget = from_value(json!({ "metadata": { "name": "keep-one" }, "spec": spec })).unwrap();
        budgets.create(&Default::default(), &budget).await.unwrap();
        let status = json!({ "status": { "observedGeneration": 1, "currentHealthy": 1, "desiredHealthy": 1 } });
        budgets.patch_status("keep-one", &PatchParams::default(), &Patch::Merge(status)).await.unwrap();

        let node = &name("drained");
        let drain = |alive, limit| timeout(PATIENCE, nodes::drain(client, node, alive, limit)).map(Result::unwrap);
        let evicted = || async {
            let all = pods.list(&Default::default()).await.unwrap();
            all.iter().filter(|pod| pod.metadata.deletion_timestamp.is_some()).map(Pod::name_any).collect::<Vec<_>>()
        };
        let blocked = drain(true, Duration::ZERO).await.unwrap_err().to_string();
        assert!(blocked.contains("default/guarded") && blocked.contains("budget keep-one"), "{blocked}");
        assert_eq!(evicted().await, ["plain"]);
        let cordoned = Api::<Node>::all(client.clone()).get("drained").await.unwrap();
        assert_eq!(cordoned.spec.unwrap().unschedulable, Some(true));

        budgets.delete("keep-one", &DeleteParams::default()).await.unwrap();
        drain(false, PATIENCE).await.unwrap();
        assert_eq!(evicted().await, ["guarded", "plain"]);
        assert!(drain(true, Duration::ZERO).await.unwrap_err().to_string().contains("has not ended"));
        for pod in evicted().await {
            pods.delete(&pod, &DeleteParams::default().grace_period(0)).await.unwrap();
        }
        drain(true, Duration::ZERO).await.unwrap();
        assert_eq!(pods.list(&Default::default()).await.unwrap().items.len(), 3);
        nodes::drain(client, &name("never-registered"), true, Duration::ZERO).await.unwrap();
    });
}

#[test]
fn a_later_node_of_the_same_name_is_spared() {
    with_add_ons(|client, _, _| async move {
        let client = &client;
        create_node(client, "reused").await;
        let (node, other) = (&name("reused"), client.clone());
        let (replacing, _) = fence(move |_| {
            let client = other.clone();
            async move {
                Api::<Node>::all(client.clone()).delete("reused", &DeleteParams::default()).await?;
                create_node(&client, "reused").await;
                Ok(())
            }
        });
        for fence in [replacing, fence(|_| async { bail!("deposed") }).0] {
            nodes::delete(client, node, &fence).await.unwrap_err();
            nodes::check_registered(client, node).await.unwrap();
        }
        for _ in 0..2 {
            nodes::delete(client, node, &fence(|_| async { Ok(()) }).0).await.unwrap();
            nodes::check_registered(client, node).await.unwrap_err();
        }
    });
}

#[test]
fn a_kubelet_works_only_while_it_is_in_the_registry() {
    with_add_ons(|client, _, pki| async move {
        let client = &client;
        let pki = &pki;
        create_node(client, "present").await;
        create_node(client, "busy").await;
        let (registered, registry) = watch::channel(Some(name("present")));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, ports::AUTHORIZER)).await.unwrap();
        let live_name = move |node| std::future::ready(registry.borrow().clone().filter(|_| node == id(1)));
        tokio::spawn(authorizer::serve(listener, live_name, |_| false));
        let kubelet = async |node: &str, number| {
            let (user, identity) = (format!("system:node:{node}"), format!("cairn:node:{}:10.64.0.2", id(number)));
            let subject = Subject { second_group: Some(&identity), ..Subject::client(&user, "system:nodes") };
            Api::<Node>::all(client_of(pki, &pki.kubernetes.issue(&subject).unwrap()).await)
        };
        let assert_denied = async |nodes: &Api<Node>, node| {
            let error = nodes.get(node).await.unwrap_err().to_string();
            assert!(error.contains("not in Cairn's registry"), "{error}");
        };
        let own = kubelet("present", 1).await;
        let state = async |address: &str| {
            let status = json!({ "status": { "addresses": [{ "type": "InternalIP", "address": address }] } });
            own.patch_status("present", &PatchParams::default(), &Patch::Merge(status)).await
        };
        // The API server takes a moment to load the policies of the add-ons.
        until("a foreign address is refused", || async { state("10.64.0.3").await.is_err() }).await;
        state("10.64.0.2").await.unwrap();
        assert!(state("10.64.0.3").await.unwrap_err().to_string().contains("only its own name and mesh address"));
        assert_denied(&kubelet("present", 2).await, "present").await;
        assert_denied(&kubelet("busy", 1).await, "busy").await;

        own.get("present").await.unwrap();
        registered.send_replace(None);
        // The API server keeps an answer for a millisecond.
        sleep(Duration::from_millis(10)).await;
        assert_denied(&own, "present").await;
    });
}

pub async fn client_of(pki: &Pki, user: &Certified) -> Client {
    config_of(pki, user).await.try_into().unwrap()
}

pub async fn config_of(pki: &Pki, user: &Certified) -> Config {
    let text = client::kubeconfig("test", &client::loopback(ports::KUBERNETES_API), pki.kubernetes.certificate(), user);
    Config::from_custom_kubeconfig(serde_json::from_str(&text).unwrap(), &Default::default()).await.unwrap()
}

/// A fence that is told how often it was asked before, and that count.
fn fence<F>(check: impl Fn(usize) -> F + Send + Sync + 'static) -> (Fence, Arc<AtomicUsize>)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    (Arc::new(move || check(count.fetch_add(1, Ordering::SeqCst)).boxed()), asked)
}

async fn controlled(client: &Client, fence: Fence, scenario: impl Future<Output = ()>) {
    tokio::select! {
        () = joining_node::control(client.clone(), fence) => panic!("the controller ended"),
        () = scenario => {}
    }
}

async fn await_joining_nodes(client: &Client) {
    until("JoiningNode is served", || async { joining(client).list(&Default::default()).await.is_ok() }).await;
}

async fn announce(client: &Client, node: &str, deadline: Option<i64>) {
    joining_node::create(client, &name(node), COMPONENTS, deadline).await.unwrap();
}

async fn gone(client: &Client, node: &str) {
    until(&format!("the JoiningNode {node} is gone"), || async { !is_joining(client, node).await }).await;
}

async fn is_joining(client: &Client, node: &str) -> bool {
    joining(client).get_opt(node).await.unwrap().is_some()
}

fn joining(client: &Client) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &ApiResource::from_gvk(&GroupVersionKind::gvk("cairn.io", "v1", "JoiningNode")))
}

pub async fn create_node(client: &Client, node: &str) {
    let manifest = json!({ "metadata": { "name": node } });
    Api::<Node>::all(client.clone()).create(&Default::default(), &from_value(manifest).unwrap()).await.unwrap();
}

async fn annotation(client: &Client, node: &str) -> Option<String> {
    Api::<Node>::all(client.clone()).get(node).await.unwrap().annotations().get(COMPONENTS_ANNOTATION).cloned()
}

fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}
