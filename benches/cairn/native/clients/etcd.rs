//! Watchers on etcd itself, each on a TLS connection of its own.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use cairn_registry::etcd::Etcd;
use etcd_client::{Client, WatchOptions};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::arrivals::{Arrivals, POLL, WAIT};
use super::{Crowd, DIALS_AT_ONCE};
use crate::native::fleet;

const PREFIX: &str = "/nodes/";

/// The first three are PEM.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub ca: String,
    pub certificate: String,
    pub key: String,
    pub count: usize,
}

/// Writes this worker's record. The answer is that of [`Arrivals::time`].
#[derive(Serialize, Deserialize)]
pub struct Move(pub usize);

pub struct Watchers {
    writer: Client,
    count: usize,
    arrivals: Arc<Arrivals>,
}

impl Crowd for Watchers {
    const NAME: &'static str = "watchers of etcd";
    type Setup = Setup;
    type Order = Move;

    async fn gather(Setup { ca, certificate, key, count }: Setup) -> Self {
        let (etcd, began) = (Etcd::new(&ca, &certificate, &key, WAIT), Instant::now());
        let mut writer = etcd.client(Ipv4Addr::LOCALHOST).await.unwrap();
        while let Err(status) = etcd.call(writer.get(PREFIX, None)).await {
            assert!(began.elapsed() < WAIT, "etcd does not start: {status}");
            tokio::time::sleep(POLL).await;
        }
        let arrivals = Arc::<Arrivals>::default();
        futures::stream::iter(0..count).for_each_concurrent(DIALS_AT_ONCE, |_| watch(&etcd, arrivals.clone())).await;
        Self { writer, count, arrivals }
    }

    async fn obey(&mut self, Move(number): Move) -> Value {
        let (record, writer) = (fleet::record(number, true), &mut self.writer);
        let (key, value) = (format!("{PREFIX}{}", record.id), serde_json::to_vec(&record).unwrap());
        let subject = key.clone();
        let change = async move {
            writer.put(key, value, None).await.unwrap();
        };
        self.arrivals.time(subject, self.count, change).await.into()
    }
}

/// Returns once etcd has taken the watch.
async fn watch(etcd: &Etcd, arrivals: Arc<Arrivals>) {
    let mut client = etcd.client(Ipv4Addr::LOCALHOST).await.unwrap();
    let mut stream = etcd.call(client.watch(PREFIX, Some(WatchOptions::new().with_prefix()))).await.unwrap();
    assert!(etcd.call(stream.message()).await.unwrap().unwrap().created());
    tokio::spawn(async move {
        let _connection = client;
        while let Some(response) = stream.message().await.unwrap() {
            for event in response.events() {
                arrivals.note(event.kv().unwrap().key_str().unwrap());
            }
        }
    });
}
