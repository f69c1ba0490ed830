//! A backup of large values, and its way back into etcd.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use cairn_api as api;
use cairn_kube::pki::{Pki, Subject};
use cairn_registry::Writes;
use cairn_registry::backup::Snapshot;
use cairn_registry::etcd::Etcd;
use cairn_registry::restore::Import;
use futures::{StreamExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::lab::{control_plane, record, retried};
use crate::support::netns::{Host, PATIENCE};
use crate::support::servers;

const METRICS: &str = "127.0.0.1:2381";
const MB: usize = 1_000_000;

/// All that etcd has put in replies, by its own count.
async fn bytes_sent() -> usize {
    let (mut connection, mut page) = (TcpStream::connect(METRICS).await.unwrap(), String::new());
    connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    connection.read_to_string(&mut page).await.unwrap();
    let value = page.lines().find_map(|line| line.strip_prefix("etcd_network_client_grpc_sent_bytes_total "));
    value.unwrap().parse::<f64>().unwrap() as usize
}

/// ConfigMaps of 1 MB and one value of nearly etcd's limit, after and before enough small keys to narrow the range.
fn content() -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut content = BTreeMap::from([(b"/registry/largest".to_vec(), vec![1; 1_570_000]), (vec![0xff; 3], vec![2])]);
    for number in 0..66 {
        content.insert(format!("/registry/configmaps/default/{number}").into(), vec![number; MB]);
    }
    for number in 0..1200 {
        for kind in ["apiservices", "secrets"] {
            content.insert(format!("/registry/{kind}/{number}").into(), number.to_string().into());
        }
    }
    content
}

#[test]
fn large_values_leave_etcd_in_small_replies_and_return_whole() {
    let (host, folder, pki) = (Host::unplugged(), tempfile::tempdir().unwrap(), Pki::generate().unwrap());
    let flags = [format!("--listen-metrics-urls=http://{METRICS}")];
    let _server = servers::etcd(&host, folder.path(), &pki, "only", Ipv4Addr::LOCALHOST, &flags);
    let own = pki.etcd.issue(&Subject::client("test", "cairn")).unwrap();
    let etcd = Etcd::new(pki.etcd.certificate(), &own.certificate, &own.key, PATIENCE);
    let founder = control_plane(0).record(record(0).addresses);

    host.block_on(async {
        let mut import = Import::new(etcd.clone()).await.unwrap();
        retried(|| import.check_ready()).await.unwrap();
        let content = content();
        let entry = |(key, value): (&Vec<u8>, &Vec<u8>)| api::StoredEntry { key: key.clone(), value: value.clone() };
        let (large, small): (Vec<_>, Vec<_>) = content.iter().map(entry).partition(|entry| entry.value.len() >= MB);
        for batch in large.chunks(1).chain(small.chunks(Writes::BATCH)) {
            import.write(&[], batch.into()).await.unwrap();
        }
        import.write(std::slice::from_ref(&founder), Vec::new()).await.unwrap();

        let take = async || Snapshot::take(etcd.clone(), folder.path().join("unused")).await.unwrap().into_parts();
        let (mut stream, mut parts, mut sent) = (take().await, Vec::new(), bytes_sent().await);
        while let Some(part) = stream.next().await {
            let before = std::mem::replace(&mut sent, bytes_sent().await);
            assert!(sent - before < 13 * MB, "etcd sent {} bytes for one part", sent - before);
            parts.push(part.unwrap());
        }
        assert!(parts.iter().flat_map(|part| part.entries.clone()).eq(content.iter().map(entry)));

        import.clear().await.unwrap();
        for part in parts.clone() {
            import.write(&api::NodeRecord::check_all(part.records).unwrap(), part.entries).await.unwrap();
        }
        assert!(take().await.try_collect::<Vec<_>>().await.unwrap() == parts);
    });
}
