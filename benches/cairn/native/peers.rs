//! From a change of a record to a real agent's WireGuard, among few peers and among many.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread::{self, sleep};
use std::time::Instant;

use cairn_host::net::mesh;
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::plane::{self, POLL, Plane};
use super::{LIMIT, fleet, key, millis, nodes};
use crate::report::quantile;
use crate::support::netns::{Host, within};
use crate::{Report, runs};

/// A sample is the median of so many.
const UPDATES: usize = 40;

/// A request that WireGuard has carried out, and when it said so.
type Applied = (String, Instant);

struct Cluster {
    plane: Plane,
    applied: UnboundedReceiver<Applied>,
    moved: Vec<bool>,
    updates: usize,
}

pub fn run(report: &mut Report) {
    let (many, few) = (nodes(), nodes() / 100);
    let (mut large, mut small) = (Cluster::with_peers(many), Cluster::with_peers(few));
    let (ours, baseline): (Vec<f64>, Vec<f64>) = (0..=runs(15)).map(|_| (large.sample(), small.sample())).unzip();
    // The first pair warms up.
    report.ratio(&key("peer_update_growth"), &ours[1..], &baseline[1..]);
    let version = large.plane.node.host.run("wireguard-go --version");
    let wireguard = format!("{}, in user space: not the kernel's", version.lines().next().unwrap());
    report.detail(&key("peer_update_growth"), json!({ "unit": "ms", "peers": [many, few], "wireguard": wireguard }));
}

impl Cluster {
    fn with_peers(count: usize) -> Self {
        let plane = Plane::found();
        plane.enrol(0..count);
        within(LIMIT, "WireGuard has every peer", || {
            sleep(POLL);
            plane.node.peers().len() == count
        });
        Self { applied: listen_in(&plane.node.host), plane, moved: vec![false; count], updates: 0 }
    }

    /// Each update gives another peer a new endpoint.
    fn sample(&mut self) -> f64 {
        let Self { plane, applied, moved, updates } = self;
        let (etcd, mut times) = (&plane.etcd, Vec::new());
        plane.run(async {
            for _ in 0..UPDATES {
                let number = *updates % moved.len();
                *updates += 1;
                moved[number] = !moved[number];
                let wanted = format!("endpoint={}:", fleet::address(number, moved[number]));
                let record = fleet::record(number, moved[number]);
                // Not from etcd's reply, which may come after WireGuard's.
                let began = Instant::now();
                plane::write(etcd, &[record]).await;
                loop {
                    let (request, done) = applied.recv().await.expect("the relay to WireGuard has ended");
                    if request.contains(&wanted) {
                        times.push(millis(done - began));
                        break;
                    }
                }
            }
        });
        quantile(&times, 0.5)
    }
}

/// Relays between the agent and its wireguard-go. Polling the device would not do: each look lists every peer.
fn listen_in(host: &Host) -> UnboundedReceiver<Applied> {
    let (usual, aside) = (host.path("/run/wireguard"), host.path("/run/wireguard-itself"));
    let socket = format!("{}.sock", mesh::LINK);
    // The whole folder, since wireguard-go exits if its socket is touched.
    fs::rename(&usual, &aside).unwrap();
    fs::create_dir(&usual).unwrap();
    let (listener, device) = (UnixListener::bind(usual.join(&socket)).unwrap(), aside.join(&socket));
    let (sender, applied) = unbounded_channel();
    thread::spawn(move || {
        while let Ok((agent, _)) = listener.accept() {
            if let Ok(done) = relay(&agent, &device) {
                sender.send(done).ok();
            }
        }
    });
    applied
}

fn relay(mut agent: &UnixStream, device: &Path) -> io::Result<Applied> {
    let (request, mut device) = (paragraph(agent)?, UnixStream::connect(device)?);
    device.write_all(request.as_bytes())?;
    let (reply, done) = (paragraph(&device)?, Instant::now());
    // The agent may hang up after the first line.
    agent.write_all(reply.as_bytes()).ok();
    if reply.ends_with("errno=0\n\n") { Ok((request, done)) } else { Err(io::Error::other(reply)) }
}

/// A request or a reply: lines up to an empty one.
fn paragraph(stream: &UnixStream) -> io::Result<String> {
    let (mut reader, mut text) = (BufReader::new(stream), String::new());
    while !text.ends_with("\n\n") {
        if reader.read_line(&mut text)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(text)
}
