//! What keeps a tenant off the control planes and off others' addresses, on a real API server.

use cairn_kube::{api_server, tenancy};
use cairn_model::ClusterSpec;
use k8s_openapi::api::core::v1::{Namespace, Pod, Service, ServiceAccount};
use kube::api::{Api, PostParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, from_value, json};

use super::with_add_ons;
use crate::registry::lab::until;

const REFUSAL: &str = "may run pods on a control plane";

#[test]
fn only_listed_namespaces_run_pods_on_a_control_plane() {
    with_add_ons(|client, _, _| async move {
        let client = &client;
        for name in ["tenant", "listed"] {
            let namespace = from_value(json!({ "metadata": { "name": name } })).unwrap();
            Api::<Namespace>::all(client.clone()).create(&Default::default(), &namespace).await.unwrap();
        }
        for namespace in ["tenant", "listed", "kube-system"] {
            let account = from_value(json!({ "metadata": { "name": "default" } })).unwrap();
            let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
            accounts.create(&Default::default(), &account).await.unwrap();
            // Before that node has joined.
            create(client, namespace, "early", json!("plane")).await.unwrap();
        }
        let (planes, listed) = (["plane".parse().unwrap()], ["listed".parse().unwrap()]);
        tenancy::refuse_pods(client, &planes, &listed).await.unwrap();
        tenancy::clear(client, &planes[0], &listed).await.unwrap();
        let on_plane = kube::api::ListParams::default().fields("spec.nodeName=plane");
        let left = Api::<Pod>::all(client.clone()).list(&on_plane).await.unwrap();
        assert_eq!(left.iter().filter_map(Pod::namespace).collect::<Vec<_>>(), ["kube-system", "listed"]);

        let is_refused = |outcome: kube::Result<()>| outcome.is_err_and(|error| error.to_string().contains(REFUSAL));
        assert!(is_refused(create(client, "tenant", "named", json!("plane")).await));
        create(client, "tenant", "on-a-worker", json!("worker")).await.unwrap();
        for namespace in ["listed", "kube-system"] {
            create(client, namespace, "named", json!("plane")).await.unwrap();
        }
        // What the scheduler does with a pod that tolerates the taint.
        for (pod, resource) in [("one", "pods/one/binding"), ("two", "bindings")] {
            create(client, "tenant", pod, Value::Null).await.unwrap();
            let bind = async |node: &str| {
                let binding = json!({ "metadata": { "name": pod }, "target": { "kind": "Node", "name": node } });
                let request = http::Request::post(format!("/api/v1/namespaces/tenant/{resource}"));
                let request = request.header("content-type", "application/json").body(binding.to_string().into_bytes());
                client.request::<Value>(request.unwrap()).await.map(drop)
            };
            assert!(is_refused(bind("plane").await), "{resource}");
            bind("worker").await.unwrap();
        }

        tenancy::refuse_pods(client, &planes, &[]).await.unwrap();
        until("the namespace is no longer listed", || async {
            is_refused(create(client, "listed", "named", json!("plane")).await)
        })
        .await;
    });
}

#[test]
fn a_service_claims_no_outside_address() {
    with_add_ons(|client, spec, _| async move {
        let client = &client;
        let spec = &spec;
        let service = json!({
            "metadata": { "name": "thief" },
            "spec": { "externalIPs": ["192.0.2.1"], "ports": [{ "port": 9000 }] },
        });
        let services = Api::<Service>::namespaced(client.clone(), "default");
        let refusal = services.create(&Default::default(), &from_value(service).unwrap()).await.unwrap_err();
        assert!(refusal.to_string().contains("Use of external IPs is denied"), "{refusal}");

        let conformance = ClusterSpec { conformance: true, ..spec.clone() };
        let flags = api_server::flags(&cairn_kube::Paths::under("/".as_ref()), &conformance);
        assert!(flags.contains(&("enable-admission-plugins", "NodeRestriction".into())), "{flags:?}");
    });
}

async fn create(client: &Client, namespace: &str, name: &str, node: Value) -> kube::Result<()> {
    let containers = json!([{ "name": "main", "image": "cairn.invalid/none" }]);
    let spec = json!({ "nodeName": node, "tolerations": [{ "operator": "Exists" }], "containers": containers });
    let pod = from_value(json!({ "metadata": { "name": name }, "spec": spec })).unwrap();
    Api::<Pod>::namespaced(client.clone(), namespace).create(&PostParams::default(), &pod).await.map(drop)
}
