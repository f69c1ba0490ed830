//! What a node reads of itself.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_cloud::{AmdCertificates, recognise};
use cairn_model::{Cloud, Instance, NodeConfig};
use cairn_os::files;
use flate2::write::GzEncoder;

use super::{assert_error, start};
use crate::support::metadata::{CLOUDS, Fault, Reply, write_dmi};

const AZURE_GROUP: &str =
    "azure:///subscriptions/8d10da13-8125-4ba9-a717-bf7490507b3d/resourceGroups/demo_group/providers/Microsoft.Compute";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn only_a_clouds_own_firmware_is_taken_for_it() {
    let firmware = |entries: &[(&str, &str)]| {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in entries {
            files::write(&root.path().join("sys/class/dmi/id").join(file), text, files::PUBLIC).unwrap();
        }
        recognise(root.path()).unwrap()
    };
    for cloud in CLOUDS {
        let root = tempfile::tempdir().unwrap();
        write_dmi(root.path(), cloud);
        assert_eq!(recognise(root.path()).unwrap(), Some(cloud));
    }
    assert_eq!(firmware(&[("sys_vendor", "A board maker\n"), ("bios_vendor", "Amazon EC2\n")]), Some(Cloud::Aws));
    let tag = ("chassis_asset_tag", "1234-5678-9012-3456-7890-1234-56\n");
    assert_eq!(
        firmware(&[("sys_vendor", "Microsoft Corporation\n"), ("product_name", "Virtual Machine\n"), tag]),
        None
    );
    assert_eq!(firmware(&[("sys_vendor", "Google\n"), ("product_name", "Eve\n")]), None);
    assert_eq!(firmware(&[("sys_vendor", "QEMU\n")]), None);
    assert_eq!(firmware(&[]), None);
}

#[tokio::test]
async fn an_instance_is_read_through_throttling_silence_and_empty_replies() {
    let azure = format!("{AZURE_GROUP}/virtualMachines/Azure-10");
    let expected = [
        (Cloud::Aws, ["i-0000000000000000a", "us-east-2", "us-east-2b", "aws:///us-east-2b/i-0000000000000000a"]),
        (Cloud::Gcp, ["gcp-10", "europe-west4", "europe-west4-a", "gce://demo-project/europe-west4-a/gcp-10"]),
        (Cloud::Azure, ["azure-10", "westeurope", "westeurope-2", azure.as_str()]),
    ];
    futures::future::join_all(expected.map(async |(cloud, expected)| {
        let server = start(cloud).await;
        server.world().flaky = true;
        server.world().faults.extend([Fault::Hang, Fault::Empty, Fault::Status(410)]);
        let found = server.client().instance().await.unwrap();
        assert_eq!([found.node_name().unwrap().as_str(), &found.region, &found.zone, &found.provider_id], expected);
        assert_eq!((found.cloud, found.address), (cloud, [192, 0, 2, 10].into()));
        assert_eq!(found.id, server.world().id);

        server.world().faults.extend([Fault::Empty; 6]);
        assert_error(server.client().instance().await, "the metadata service has no");
        server.world().down = true;
        assert_error(server.client().instance().await, "failed");
    }))
    .await;
}

#[tokio::test]
async fn a_scale_sets_vm_goes_by_its_computer_name() {
    let server = start(Cloud::Azure).await;
    server.world().in_scale_set = true;
    let Instance { name, zone, provider_id, .. } = server.client().instance().await.unwrap();
    assert_eq!((name.as_str(), zone.as_str()), ("Azure-10", ""));
    assert_eq!(provider_id, format!("{AZURE_GROUP}/virtualMachineScaleSets/pool/virtualMachines/3"));
}

#[tokio::test]
async fn what_the_host_writes_must_be_plain() {
    for cloud in CLOUDS {
        let server = start(cloud).await;
        let good = server.client().instance().await.unwrap();
        for text in ["a\nb", "--flag", "a/../b", "..", "a b", "\u{1b}[2J", &"a".repeat(600)] {
            server.world().id = text.into();
            let error = assert_error(server.client().instance().await, "cannot be an instance's ID");
            assert!(error.len() < 200 && !error.contains(char::is_control), "{error}");
            let spoilers: [fn(&mut Instance) -> &mut String; 4] =
                [|it| &mut it.name, |it| &mut it.region, |it| &mut it.zone, |it| &mut it.provider_id];
            for field in spoilers {
                let mut spoilt = good.clone();
                *field(&mut spoilt) = text.into();
                assert!(spoilt.check().is_err(), "{spoilt:?}");
            }
        }
        for end in ["/..", "?x", "\n", &"a".repeat(600)] {
            assert!(Instance { provider_id: format!("{}{end}", good.provider_id), ..good.clone() }.check().is_err());
        }
        for address in ["0.0.0.0", "127.0.0.1", "169.254.0.1", "224.0.0.1", "255.255.255.255"] {
            assert!(Instance { address: address.parse().unwrap(), ..good.clone() }.check().is_err(), "{address}");
        }
    }
}

#[tokio::test]
async fn each_service_has_its_own_refusals() {
    let aws = start(Cloud::Aws).await;
    aws.world().faults.push_back(Fault::Status(403));
    assert_error(aws.client().instance().await, "turned off");
    assert_eq!(aws.world().requests.len(), 1);
    aws.world().replies.insert("user-data", Reply::status(401));
    assert_error(aws.client().configuration().await, "401");
    assert_eq!(aws.world().requests[1..].iter().filter(|line| line.starts_with("PUT")).count(), 2);

    let gcp = start(Cloud::Gcp).await;
    gcp.world().replies.insert("user-data", Reply::ok("a captive portal"));
    assert_error(gcp.client().configuration().await, "not from GCP");
}

#[tokio::test]
async fn user_data_is_unwrapped_and_bounded() {
    let text = b"owner_key = 'x'\n".to_vec();
    let base64 = |bytes: &[u8]| format!("{}\n", BASE64_STANDARD.encode(bytes)).into_bytes();
    let (full, over) = (vec![b'#'; NodeConfig::MAX_BYTES], vec![b'#'; NodeConfig::MAX_BYTES + 1]);
    for cloud in CLOUDS {
        let server = start(cloud).await;
        let read = async |data: Option<Vec<u8>>| {
            server.world().user_data = data;
            server.client().configuration().await
        };
        for wrapped in [text.clone(), base64(&text), gzip(&text), base64(&gzip(&text))] {
            assert_eq!(read(Some(wrapped)).await.unwrap().as_ref(), Some(&text));
        }
        assert_eq!(read(Some(gzip(&full))).await.unwrap().as_ref(), Some(&full));
        for nothing in [None, Some(Vec::new()), Some(gzip(b""))] {
            assert_eq!(read(nothing).await.unwrap(), None);
        }
        for long in [over.clone(), base64(&over), gzip(&over), vec![b'#'; 300 << 10]] {
            assert_error(read(Some(long)).await, "over the limit");
        }
        assert_error(read(Some(gzip(&text)[..20].to_vec())).await, "gzip is damaged");
    }
}

#[tokio::test]
async fn only_azure_gets_a_ready_report() {
    for cloud in CLOUDS {
        let server = start(cloud).await;
        server.world().flaky = true;
        server.client().report_ready().await.unwrap();
        let world = server.world();
        assert_eq!((world.ready_reports, world.requests.len()), if cloud == Cloud::Azure { (1, 4) } else { (0, 0) });
    }
    let server = start(Cloud::Azure).await;
    server.world().replies.insert("goalstate", Reply::ok("<GoalState/>"));
    assert_error(server.client().report_ready().await, "the goal state lacks");
}

#[tokio::test]
async fn what_evidence_needs_comes_decoded() {
    let bytes: Vec<u8> = (0..=255).collect();
    let certificates = AmdCertificates { vcek: bytes.clone(), chain: vec![vec![1], vec![2]] };
    for cloud in CLOUDS {
        let server = start(cloud).await;
        let client = server.client();
        server.world().flaky = true;
        server.world().identity_document.clone_from(&bytes);
        server.world().amd_certificates = certificates.clone();
        server.world().td_quote = Box::new(|report| [b"quote", report].concat());
        assert_eq!(client.identity_document().await.unwrap(), (cloud != Cloud::Gcp).then(|| bytes.clone()));
        if cloud == Cloud::Azure {
            assert_eq!(client.amd_certificates().await.unwrap(), certificates);
            assert_eq!(client.td_quote(&bytes).await.unwrap(), [b"quote", &bytes[..]].concat());
        } else {
            assert_error(client.amd_certificates().await, "only Azure");
            assert_error(client.td_quote(&bytes).await, "only Azure");
        }
    }
}
