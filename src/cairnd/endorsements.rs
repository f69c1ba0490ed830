//! Tries the attestation hardware at boot, and keeps at hand what vendors and the cloud sign about it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_attest::cloud::azure;
use cairn_attest::{Collateral, Evidence, Wanted, claimed_machine, issuer_url, parse_certificates};
use cairn_channel::Attest;
use cairn_cloud::Metadata;
use cairn_cloud::http::{Client, Reply, Request};
use cairn_cloud::vendors::Vendors;
use cairn_host::hardware::Hardware;
use cairn_model::{MachineId, Platform, VendorUrls};
use cairn_os::tasks::{blocking, filled};
use cairn_trust::{Attester, Endorsements, QuoteService, Status};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::controller::{Next, Reconcile, Runner};
use crate::environment::{Environment, UnderlayState};

/// A service that is down must not hold up the boot: the verifier may have what it would give.
const GATHERING_TIME: Duration = Duration::from_secs(30);
/// Azure's document lasts six hours.
const REFRESH: Duration = Duration::from_secs(60 * 60);
/// Intel's collateral lasts thirty days, and vendors limit their callers.
const VENDOR_REFRESH: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_CERTIFICATE_BYTES: usize = 4096;

pub struct Endorser {
    pub environment: Environment,
    pub hardware: Hardware,
    pub attester: Attester,
    pub metadata: Option<Metadata>,
    pub vendors: VendorUrls,
    pub underlay: UnderlayState,
    pub status: Arc<Status>,
    /// Filled once the hardware has been seen to work.
    pub machine: watch::Sender<Option<MachineId>>,
}

struct Gathering {
    inputs: Endorser,
    /// The hardware's last answer.
    sample: Option<(MachineId, Evidence)>,
    held: Endorsements,
    vendors_due: Instant,
}

impl Endorser {
    pub fn start(self, runner: &Runner) {
        let controller = runner.controller("endorsements").on_console();
        let controller = controller.retry(self.environment.timing.silence, REFRESH / 2);
        controller.start(Gathering {
            inputs: self,
            sample: None,
            held: Endorsements::default(),
            vendors_due: Instant::now(),
        });
    }

    async fn sample(&self) -> Result<(MachineId, Evidence)> {
        let attester = self.attester.clone();
        let evidence = match self.hardware.is_tpm_alone() {
            true => Evidence::default(),
            false => blocking(move || attester.sample()).await?,
        };
        Ok((claimed_machine(&self.attester.hello(), &evidence)?, evidence))
    }
}

impl Reconcile for Gathering {
    async fn reconcile(&mut self) -> Result<Next> {
        let inputs = &self.inputs;
        if inputs.hardware.is_tpm_alone()
            && let Ok((machine, _)) = inputs.sample().await
        {
            inputs.machine.send_replace(Some(machine));
            return Ok(Next::Never);
        }
        let sample = match self.sample.take() {
            // The host's firmware may have been updated, and with it the key that signs.
            Some((machine, last)) => (machine, inputs.sample().await.map_or(last, |(_, fresh)| fresh)),
            None => {
                filled(&inputs.underlay).await;
                let first = inputs.status.step("trying the attestation hardware", || inputs.sample()).await;
                tracing::info!("this is machine {}, on the platform {}", first.0, inputs.hardware.platform());
                first
            }
        };
        let (machine, evidence) = self.sample.insert(sample);
        let from_cloud = ask_cloud(inputs, evidence, &mut self.held).await;
        let mut from_vendor = Ok(());
        if Instant::now() >= self.vendors_due {
            from_vendor = bounded(ask_vendor(inputs, evidence, &mut self.held.collateral)).await;
            if from_vendor.is_ok() {
                self.vendors_due = Instant::now() + VENDOR_REFRESH;
            }
        }
        inputs.attester.set_endorsements(self.held.clone());
        inputs.machine.send_replace(Some(*machine));
        from_cloud.and(from_vendor).context("cannot get all that vouches for this machine")?;
        Ok(Next::After(REFRESH))
    }
}

/// On Azure, only the metadata service turns a TDX report into a quote.
pub fn quote_service(metadata: Metadata) -> QuoteService {
    let runtime = Handle::current();
    Arc::new(move |report| runtime.block_on(bounded(metadata.td_quote(report))))
}

async fn bounded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(GATHERING_TIME, work).await.context("there was no answer in time")?
}

async fn ask_cloud(inputs: &Endorser, evidence: &Evidence, endorsements: &mut Endorsements) -> Result<()> {
    let Some(metadata) = &inputs.metadata else { return Ok(()) };
    // Each is of use without the others.
    let has_issuers = !endorsements.intermediates.is_empty();
    let issuers = async { if has_issuers { Ok(None) } else { intermediates(inputs).await.map(Some) } };
    let on_snp = azure::snp_report(&evidence.paravisor_report).is_some();
    let vcek = async { if on_snp { metadata.amd_certificates().await.map(Some) } else { Ok(None) } };
    let (issuers, vcek, document) =
        tokio::join!(bounded(issuers), bounded(vcek), bounded(metadata.identity_document()));
    let outcomes = [
        issuers.map(|found| endorsements.intermediates.extend(found.into_iter().flatten())),
        vcek.and_then(|found| {
            Ok(found.map_or(Ok(()), |found| endorsements.collateral.add_amd_certificate(found.vcek))?)
        }),
        document.map(|found| endorsements.identity_document = found.unwrap_or_default()),
    ];
    outcomes.into_iter().collect()
}

/// A cloud's certificate in the TPM says where its issuer's is, and so does that.
async fn intermediates(inputs: &Endorser) -> Result<Vec<Vec<u8>>> {
    let depth = match inputs.hardware.platform() {
        Platform::Gcp => 1,
        Platform::Azure => 2,
        _ => 0,
    };
    let (root, time_limit) = (inputs.environment.root.clone(), inputs.environment.services.time_limit);
    let client = Client { root, time_limit, max_reply_bytes: MAX_CERTIFICATE_BYTES };
    let mut chain = inputs.attester.hello().certificates;
    for _ in 0..depth {
        let Some(url) = chain.last().and_then(|der| issuer_url(der)) else { break };
        let reply =
            client.send_retrying(&Request::get(url), inputs.environment.services.retry, Reply::is_transient).await;
        chain.extend(parse_certificates(&reply?.success()?.body)?.into_iter().next());
    }
    Ok(chain.into_iter().skip(1).collect())
}

/// Asks only a service that the configuration names.
async fn ask_vendor(inputs: &Endorser, evidence: &Evidence, held: &mut Collateral) -> Result<()> {
    let services = &inputs.vendors;
    let url = if evidence.tdx_quote.is_empty() { &services.amd } else { &services.intel };
    let Some(wanted) = url.as_ref().map(|_| Wanted::of_evidence(evidence)).transpose()?.flatten() else {
        return Ok(());
    };
    let mut vendors = Vendors { amd: services.amd.clone(), intel: services.intel.clone(), ..Vendors::default() };
    vendors.client.root.clone_from(&inputs.environment.root);
    vendors.retry = inputs.environment.services.retry;
    held.merge(vendors.fetch(&wanted).await?);
    Ok(())
}
