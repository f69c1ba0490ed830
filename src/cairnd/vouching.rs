//! Tries the attestation hardware at boot, and keeps at hand what vendors and the cloud sign about it.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_attest::cloud::azure;
use cairn_attest::{Collateral, Evidence, Wanted, claimed_machine, issuer_url, parse_certificates};
use cairn_channel::Attest;
use cairn_cloud::Metadata;
use cairn_cloud::http::{Client, Reply, Request};
use cairn_cloud::vendors::Vendors;
use cairn_model::Platform;
use cairn_trust::{QuoteService, Vouchers};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

use super::{Agent, blocking, filled, status};

/// A service that is down must not hold up the boot: the verifier may have what it would give.
const GATHERING_TIME: Duration = Duration::from_secs(30);
/// Azure's document lasts six hours.
const REFRESH: Duration = Duration::from_secs(60 * 60);
/// Intel's collateral lasts thirty days, and vendors limit their callers.
const VENDOR_REFRESH: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_CERTIFICATE_BYTES: usize = 4096;

/// Names the machine once its hardware has been seen to work.
pub async fn run(agent: &Agent) -> Infallible {
    let sample = || async {
        let attester = agent.attester.clone();
        let evidence = match agent.hardware.is_tpm_alone() {
            true => Evidence::default(),
            false => blocking(move || attester.sample()).await?,
        };
        Ok((claimed_machine(&agent.attester.hello(), &evidence)?, evidence))
    };
    if let (true, Ok((machine, _))) = (agent.hardware.is_tpm_alone(), sample().await) {
        agent.machine_id.send_replace(Some(machine));
        return pending().await;
    }
    filled(&agent.underlay).await;
    let (machine, mut evidence) = agent.status.step("trying the attestation hardware", sample).await;
    tracing::info!("this is machine {machine}, on the platform {}", agent.hardware.platform());
    let (mut vouchers, mut pause, mut vendors_due) = (Vouchers::default(), Duration::ZERO, Instant::now());
    loop {
        let from_cloud = ask_cloud(agent, &evidence, &mut vouchers).await;
        let mut from_vendor = Ok(());
        if Instant::now() >= vendors_due {
            from_vendor = bounded(ask_vendor(agent, &evidence, &mut vouchers.collateral)).await;
            if from_vendor.is_ok() {
                vendors_due = Instant::now() + VENDOR_REFRESH;
            }
        }
        agent.attester.set_vouchers(vouchers.clone());
        agent.machine_id.send_replace(Some(machine));
        pause = match from_cloud.and(from_vendor) {
            Ok(()) => REFRESH,
            Err(error) => {
                status::warn(&format!("cannot get all that vouches for this machine: {error:#}"));
                let first = agent.environment.timing.silence;
                if pause == REFRESH { first } else { (pause * 2).clamp(first, REFRESH / 2) }
            }
        };
        sleep(pause).await;
        // The host's firmware may have been updated, and with it the key that signs.
        evidence = sample().await.map_or(evidence, |(_, fresh)| fresh);
    }
}

/// On Azure, only the metadata service turns a TDX report into a quote.
pub fn quote_service(metadata: Metadata) -> QuoteService {
    let runtime = Handle::current();
    std::sync::Arc::new(move |report| runtime.block_on(bounded(metadata.td_quote(report))))
}

async fn bounded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(GATHERING_TIME, work).await.context("there was no answer in time")?
}

async fn ask_cloud(agent: &Agent, evidence: &Evidence, vouchers: &mut Vouchers) -> Result<()> {
    let Some(metadata) = &agent.metadata else { return Ok(()) };
    // Each is of use without the others.
    let has_issuers = !vouchers.intermediates.is_empty();
    let issuers = async { if has_issuers { Ok(None) } else { intermediates(agent).await.map(Some) } };
    let on_snp = azure::snp_report(&evidence.paravisor_report).is_some();
    let vcek = async { if on_snp { metadata.amd_certificates().await.map(Some) } else { Ok(None) } };
    let (issuers, vcek, document) =
        tokio::join!(bounded(issuers), bounded(vcek), bounded(metadata.identity_document()));
    let outcomes = [
        issuers.map(|found| vouchers.intermediates.extend(found.into_iter().flatten())),
        vcek.and_then(|found| Ok(found.map_or(Ok(()), |found| vouchers.collateral.add_amd_certificate(found.vcek))?)),
        document.map(|found| vouchers.identity_document = found.unwrap_or_default()),
    ];
    outcomes.into_iter().collect()
}

/// A cloud's certificate in the TPM says where its issuer's is, and so does that.
async fn intermediates(agent: &Agent) -> Result<Vec<Vec<u8>>> {
    let depth = match agent.hardware.platform() {
        Platform::Gcp => 1,
        Platform::Azure => 2,
        _ => 0,
    };
    let (root, time_limit) = (agent.environment.root.clone(), agent.environment.services.time_limit);
    let client = Client { root, time_limit, max_reply_bytes: MAX_CERTIFICATE_BYTES };
    let mut chain = agent.attester.hello().certificates;
    for _ in 0..depth {
        let Some(url) = chain.last().and_then(|der| issuer_url(der)) else { break };
        let reply =
            client.send_retrying(&Request::get(url), agent.environment.services.retry, Reply::is_transient).await;
        chain.extend(parse_certificates(&reply?.success()?.body)?.into_iter().next());
    }
    Ok(chain.into_iter().skip(1).collect())
}

/// Asks only a service that the configuration names.
async fn ask_vendor(agent: &Agent, evidence: &Evidence, held: &mut Collateral) -> Result<()> {
    let services = &agent.config.collateral;
    let url = if evidence.tdx_quote.is_empty() { &services.amd } else { &services.intel };
    let Some(wanted) = url.as_ref().map(|_| Wanted::of_evidence(evidence)).transpose()?.flatten() else {
        return Ok(());
    };
    let mut vendors = Vendors { amd: services.amd.clone(), intel: services.intel.clone(), ..Vendors::default() };
    vendors.client.root.clone_from(&agent.environment.root);
    vendors.retry = agent.environment.services.retry;
    held.merge(vendors.fetch(&wanted).await?);
    Ok(())
}
