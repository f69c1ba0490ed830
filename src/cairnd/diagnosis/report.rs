//! The node's condition, from the node alone. A part that cannot be read is named, and the rest is still told.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_api::{CertificateReport, DiskReport, MemoryReport, NodeReport, PeerReport};
use cairn_host::net::mesh;
use cairn_os::files::{self, children};
use cairn_os::tasks::blocking;
use zeroize::Zeroizing;

use super::{Diagnosis, in_time};
use crate::logs::{unix_micros, uptime};

const KUBERNETES: &str = "etc/kubernetes";
const MAX_FILE_BYTES: usize = 64 << 10;
const MAX_CERTIFICATES: usize = 64;

pub async fn gather(diagnosis: &Diagnosis) -> NodeReport {
    let (services, disks, peers, certificates) = tokio::join!(
        in_time(diagnosis.site.machine.services()),
        in_time(disks(diagnosis)),
        in_time(peers(diagnosis)),
        in_time(certificates(diagnosis)),
    );
    let mut gaps = Vec::new();
    NodeReport {
        name: diagnosis.node.name().map(|name| name.to_string()).unwrap_or_default(),
        state: diagnosis.site.status.state().to_string(),
        error: diagnosis.site.status.error(),
        step: diagnosis.site.status.current_step(),
        kubernetes_version: diagnosis.site.image.kubernetes.version.clone(),
        uptime_seconds: uptime().as_secs(),
        clock: diagnosis.site.clock.borrow().clone(),
        services: part("the services", services, &mut gaps).unwrap_or_default(),
        disks: part("the disks", disks, &mut gaps).unwrap_or_default(),
        memory: part("the memory", memory(), &mut gaps),
        peers: part("the mesh", peers, &mut gaps).unwrap_or_default(),
        certificates: part("the certificates", certificates, &mut gaps).unwrap_or_default(),
        gaps,
        controllers: diagnosis.controllers.reports(),
        time_micros: unix_micros(SystemTime::now()),
    }
}

fn part<T>(what: &str, outcome: Result<T>, gaps: &mut Vec<String>) -> Option<T> {
    outcome.inspect_err(|error| gaps.push(format!("cannot read {what}: {error:#}"))).ok()
}

async fn disks(diagnosis: &Diagnosis) -> Result<Vec<DiskReport>> {
    let state = diagnosis.node.peers().map(|_| ("state", diagnosis.state_folder.clone()));
    let places = state.into_iter().chain([("run", diagnosis.site.this_boot.path.clone())]);
    blocking(move || places.map(|(name, path)| disk(name, &path)).collect()).await
}

fn disk(name: &str, path: &Path) -> Result<DiskReport> {
    let found = nix::sys::statvfs::statvfs(path).with_context(|| path.display().to_string())?;
    Ok(DiskReport {
        name: name.into(),
        total_bytes: found.blocks().saturating_mul(found.fragment_size()),
        free_bytes: found.blocks_available().saturating_mul(found.fragment_size()),
        total_inodes: found.files(),
        free_inodes: found.files_available(),
    })
}

fn memory() -> Result<MemoryReport> {
    let text = fs::read_to_string("/proc/meminfo")? + fs::read_to_string("/proc/self/status")?.as_str();
    let bytes = |label: &str| {
        let rest = text.lines().find_map(|line| line.strip_prefix(label));
        let kibibytes = rest.and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
        kibibytes.map(|kibibytes| kibibytes << 10).with_context(|| format!("the kernel gives no {label:?}"))
    };
    Ok(MemoryReport {
        total_bytes: bytes("MemTotal:")?,
        available_bytes: bytes("MemAvailable:")?,
        agent_bytes: bytes("VmRSS:")?,
    })
}

async fn peers(diagnosis: &Diagnosis) -> Result<Vec<PeerReport>> {
    let Some(member) = diagnosis.node.peers() else { return Ok(Vec::new()) };
    let activity = mesh::activity(diagnosis.site.environment.wireguard, mesh::LINK).await?;
    let mut names = BTreeMap::new();
    names.extend(member.control_planes.borrow().iter().map(|record| (record.wireguard, record.name.to_string())));
    names.extend(member.node_cache.borrow().values().map(|record| (record.wireguard, record.name.to_string())));
    let reports = activity.into_iter().map(|(key, activity)| PeerReport {
        name: names.remove(&key).unwrap_or_else(|| BASE64_STANDARD.encode(key.0)),
        endpoint: activity.endpoint.map(|endpoint| endpoint.to_string()).unwrap_or_default(),
        last_handshake: activity.handshake.map(|time| unix_micros(time) / 1_000_000),
        received_bytes: activity.received,
        sent_bytes: activity.sent,
    });
    let mut reports: Vec<_> = reports.collect();
    reports.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(reports)
}

async fn certificates(diagnosis: &Diagnosis) -> Result<Vec<CertificateReport>> {
    let own = diagnosis.node.peers().and_then(|member| member.credentials().chain().expiry());
    let own = own.map(|expiry| CertificateReport { name: "agent".into(), expires_at: expiry.unix_timestamp() });
    let folder = diagnosis.site.environment.root.join(KUBERNETES);
    blocking(move || {
        let paths = ["", "pki", "pki/etcd"].into_iter().flat_map(|inner| children(&folder.join(inner)));
        let found = paths.filter_map(|path| {
            let name = path.strip_prefix(&folder).ok()?.to_str()?.to_owned();
            Some(CertificateReport { name, expires_at: expiry(&path)? })
        });
        Ok(own.into_iter().chain(found).take(MAX_CERTIFICATES).collect())
    })
    .await
}

/// Of a certificate, or of the one in a kubeconfig.
fn expiry(path: &Path) -> Option<i64> {
    let read = || files::read(path, MAX_FILE_BYTES).ok();
    let certificate = match path.extension()?.to_str()? {
        "crt" => read()?,
        "conf" => client_certificate(std::str::from_utf8(&Zeroizing::new(read()?)).ok()?)?,
        _ => return None,
    };
    let block = pem::parse(certificate).ok()?;
    let (_, parsed) = x509_parser::parse_x509_certificate(block.contents()).ok()?;
    Some(parsed.validity().not_after.timestamp())
}

/// kubeadm writes YAML, and the agent JSON.
fn client_certificate(kubeconfig: &str) -> Option<Vec<u8>> {
    let value = kubeconfig.split_once("client-certificate-data")?.1.trim_start_matches(['"', ':', ' ']);
    BASE64_STANDARD.decode(value.split(['"', '\n']).next()?).ok()
}
