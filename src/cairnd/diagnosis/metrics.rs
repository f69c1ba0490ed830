//! Prometheus metrics, on the mesh address alone. Any pod may ask, so they hold numbers and no text of a log.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api::NodeReport;
use cairn_model::ports;
use prometheus_client::encoding::prometheus_text::{CONTENT_TYPE, encode};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::{Diagnosis, report};
use crate::controller::{self, Next, Runner};

const MAX_CONNECTIONS: usize = 32;
/// So that one pod cannot keep the others out.
const MAX_PER_CALLER: usize = 4;
const MAX_REQUEST_BYTES: u64 = 8 << 10;
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
/// Above the time that a report may take.
const CONNECTION_LIMIT: Duration = Duration::from_secs(30);
/// However often they are asked for, the numbers are gathered no more often.
const FRESH: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);
/// WireGuard uses a session's keys no longer.
const SESSION_SECONDS: i64 = 180;

type Cache = Mutex<Option<(Instant, String)>>;

pub fn start(runner: &Runner, diagnosis: Arc<Diagnosis>, mesh: Ipv4Addr) {
    runner.controller("metrics").start_with(diagnosis, move |diagnosis| serve(diagnosis, mesh));
}

async fn serve(diagnosis: Arc<Diagnosis>, mesh: Ipv4Addr) -> Result<Next> {
    let listener = TcpListener::bind((mesh, ports::METRICS)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {}", ports::METRICS))?;
    controller::working();
    let cache = Arc::new(Cache::default());
    let mut connections: Vec<(IpAddr, JoinHandle<_>)> = Vec::new();
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        connections.retain(|(_, task)| !task.is_finished());
        let of_caller = connections.iter().filter(|(caller, _)| *caller == from.ip()).count();
        if connections.len() < MAX_CONNECTIONS && of_caller < MAX_PER_CALLER {
            let answering = timeout(CONNECTION_LIMIT, answer(diagnosis.clone(), cache.clone(), stream));
            connections.push((from.ip(), tokio::spawn(answering)));
        }
    }
}

async fn answer(diagnosis: Arc<Diagnosis>, cache: Arc<Cache>, mut stream: TcpStream) -> Option<()> {
    let request = timeout(REQUEST_LIMIT, request_line(&mut stream)).await.ok()??;
    let (status, body) = if request.starts_with("GET /metrics ") || request.starts_with("GET /metrics?") {
        ("200 OK", current(&diagnosis, &cache).await)
    } else {
        ("404 Not Found", "only GET /metrics is served\n".to_owned())
    };
    let headers = format!("Content-Type: {CONTENT_TYPE}\r\nContent-Length: {}", body.len());
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}").as_bytes()).await.ok()
}

/// Reads the headers too, since closing with unread bytes would reset the connection.
async fn request_line(stream: &mut TcpStream) -> Option<String> {
    let mut lines = BufReader::new(stream.take(MAX_REQUEST_BYTES)).lines();
    let first = lines.next_line().await.ok()??;
    while !lines.next_line().await.ok()??.is_empty() {}
    Some(first)
}

async fn current(diagnosis: &Diagnosis, cache: &Cache) -> String {
    let mut cached = cache.lock().await;
    if let Some((_, text)) = cached.as_ref().filter(|(made, _)| made.elapsed() < FRESH) {
        return text.clone();
    }
    let report = report::gather(diagnosis).await;
    let is_heard = diagnosis.node.peers().is_some_and(|peers| !peers.is_lost());
    let text = render(&report, is_heard);
    *cached = Some((Instant::now(), text.clone()));
    text
}

fn render(report: &NodeReport, is_heard: bool) -> String {
    let NodeReport { services, controllers, disks, peers, certificates, memory, clock, .. } = report;
    let mut page = Page(Registry::with_prefix("cairn"));
    page.gauges("node_state", "The node's state", "state", std::iter::once((&report.state, 1)));
    page.gauge("registry_reachable", "Whether a control plane takes the node's reports", is_heard.into());
    page.gauge("report_gaps", "Parts of the node's report that could not be read", report.gaps.len() as u64);

    let running = services.iter().map(|service| (&service.name, service.running.into()));
    page.gauges("service_running", "Whether a service runs", "service", running);
    let restarts = services.iter().map(|service| (&service.name, service.restarts.into()));
    page.counters("service_restarts", "Restarts of a service that ended by itself", "service", restarts);
    let healthy = controllers.iter().map(|controller| (&controller.name, controller.error.is_empty().into()));
    page.gauges("controller_healthy", "Whether a controller's last round worked", "controller", healthy);
    let failures = controllers.iter().map(|controller| (&controller.name, controller.failures));
    page.counters("controller_failures", "Failed rounds of a controller", "controller", failures);

    let sizes = disks.iter().map(|disk| (&disk.name, disk.total_bytes));
    page.gauges("disk_size_bytes", "The size of a file system", "disk", sizes);
    let free = disks.iter().map(|disk| (&disk.name, disk.free_bytes));
    page.gauges("disk_free_bytes", "Free space in a file system", "disk", free);
    let inodes = disks.iter().map(|disk| (&disk.name, disk.free_inodes));
    page.gauges("disk_free_inodes", "Free inodes in a file system", "disk", inodes);
    if let Some(memory) = memory {
        page.gauge("memory_size_bytes", "The node's memory", memory.total_bytes);
        page.gauge("memory_available_bytes", "Memory that can be had", memory.available_bytes);
        page.gauge("agent_resident_bytes", "The agent's resident memory", memory.agent_bytes);
    }

    let recent = report.time_micros / 1_000_000 - SESSION_SECONDS;
    let active = peers.iter().filter(|peer| peer.last_handshake.is_some_and(|time| time >= recent)).count();
    page.gauge("mesh_peers", "WireGuard peers", peers.len() as u64);
    page.gauge("mesh_active_peers", "Peers with a handshake in the last three minutes", active as u64);
    if let Some(clock) = clock {
        let help = "How far the source of time was last ahead of the node";
        page.0.register("clock_offset_seconds", help, ConstGauge::new(clock.offset_seconds));
    }
    let ends = certificates.iter().map(|it| (&it.name, it.expires_at.try_into().unwrap_or_default()));
    page.gauges("certificate_expiry_timestamp_seconds", "When a certificate ends", "certificate", ends);

    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &page.0);
    text
}

struct Page(Registry);

/// One label's name and value.
type Label = [(String, String); 1];
/// The value of that label, and of the metric.
type Sample<'a> = (&'a String, u64);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn gauges<'a>(&mut self, name: &str, help: &str, label: &str, samples: impl Iterator<Item = Sample<'a>>) {
        let family = Family::<Label, Gauge<u64, AtomicU64>>::default();
        for (subject, value) in samples {
            family.get_or_create(&[(label.into(), subject.clone())]).set(value);
        }
        self.0.register(name, help, family);
    }

    fn counters<'a>(&mut self, name: &str, help: &str, label: &str, samples: impl Iterator<Item = Sample<'a>>) {
        let family = Family::<Label, Counter>::default();
        for (subject, value) in samples {
            family.get_or_create(&[(label.into(), subject.clone())]).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}
