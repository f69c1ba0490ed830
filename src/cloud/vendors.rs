//! AMD's key distribution service and Intel's provisioning service, or mirrors with the same paths.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use cairn_attest::collateral::PckCa;
use cairn_attest::snp::{Product, Tcb};
use cairn_attest::{Bytes, Collateral, Wanted, parse_certificates, parse_revocation_list, tdx};
use percent_encoding::percent_decode_str;
use tokio::time::{sleep, timeout};

use super::http::{Client, Reply, Request, Retry};

pub const AMD_URL: &str = "https://kdsintf.amd.com";
pub const INTEL_URL: &str = "https://api.trustedservices.intel.com";
/// Intel serves this one list from another host. A PCCS has a path for it.
const INTEL_ROOT_LIST: &str = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der";
/// For all requests of one fetch. AMD's service has its clients wait ten seconds at a time.
const FETCH_LIMIT: Duration = Duration::from_secs(120);

/// The default names no service, and so contacts none.
#[derive(Clone, Debug)]
pub struct Vendors {
    /// The URLs up to `/vcek/v1`, and up to `/tdx/certification`.
    pub amd: Option<String>,
    pub intel: Option<String>,
    pub client: Client,
    pub retry: Retry,
    /// Before each request.
    pub pause: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause:#}")]
pub struct FetchError {
    /// Whether the service gave no reply, or only such as ask to come back later.
    pub is_down: bool,
    cause: anyhow::Error,
}

impl FetchError {
    fn down(cause: anyhow::Error) -> Self {
        Self { is_down: true, cause: cause.context("the service is down or busy") }
    }
}

impl From<anyhow::Error> for FetchError {
    fn from(cause: anyhow::Error) -> Self {
        Self { is_down: false, cause }
    }
}

impl Default for Vendors {
    fn default() -> Self {
        let client = Client { max_reply_bytes: Collateral::MAX_ITEM_BYTES, ..Client::default() };
        Self { amd: None, intel: None, client, retry: Retry::default(), pause: Duration::from_millis(100) }
    }
}

impl Vendors {
    /// The items say that they are the wanted ones, and are not verified. A VCEK comes with its product's revocation
    /// list if that can be had.
    pub async fn fetch(&self, wanted: &Wanted) -> Result<Collateral, FetchError> {
        let fetching = async {
            let url = self.url_for(wanted).context("no URL is set for its vendor")?.trim_end_matches('/');
            let found = match wanted {
                Wanted::Vcek { products, chip, tcb } => self.vcek(url, products, chip, *tcb).await?,
                Wanted::AmdList { product } => self.amd_list(url, *product).await?,
                Wanted::Intel { fmspc, ca } => self.intel_set(url, *fmspc, *ca).await?,
            };
            if wanted.is_in(&found) { Ok(found) } else { Err(anyhow!("the service sent something else").into()) }
        };
        let fetched =
            timeout(FETCH_LIMIT, fetching).await.unwrap_or_else(|_| Err(FetchError::down(anyhow!("time is up"))));
        fetched.map_err(|error| FetchError { cause: error.cause.context(format!("cannot fetch {wanted}")), ..error })
    }

    pub fn url_for(&self, wanted: &Wanted) -> Option<&str> {
        match wanted {
            Wanted::Vcek { .. } | Wanted::AmdList { .. } => self.amd.as_deref(),
            Wanted::Intel { .. } => self.intel.as_deref(),
        }
    }

    /// Asks under each product, since only the report's signature tells which certificate is the right one.
    async fn vcek(&self, url: &str, products: &[Product], chip: &[u8], tcb: Tcb) -> Result<Collateral, FetchError> {
        let Tcb { fmc, bootloader, tee, snp, microcode } = tcb;
        let (mut found, mut failure) = (Collateral::default(), None);
        for product in products {
            let fmc = if *product == Product::Turin { format!("fmcSPL={fmc}&") } else { String::new() };
            let levels = format!("{fmc}blSPL={bootloader}&teeSPL={tee}&snpSPL={snp}&ucodeSPL={microcode}");
            let reply = self.get(format!("{url}/vcek/v1/{product:?}/{}?{levels}", hex::encode(chip))).await;
            match reply.and_then(|reply| Ok(found.add_amd_certificate(reply.body).map_err(anyhow::Error::from)?)) {
                Ok(()) => found.merge(self.amd_list(url, *product).await.unwrap_or_default()),
                Err(error) if error.is_down && found.is_empty() => return Err(error),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.filter(|_| found.is_empty()).map_or(Ok(found), Err)
    }

    async fn amd_list(&self, url: &str, product: Product) -> Result<Collateral, FetchError> {
        let mut found = Collateral::default();
        let list = self.get(format!("{url}/vcek/v1/{product:?}/crl")).await?.body;
        found.add_amd_revocation_list(list).map_err(anyhow::Error::from)?;
        Ok(found)
    }

    async fn intel_set(&self, url: &str, fmspc: Bytes<6>, ca: PckCa) -> Result<Collateral, FetchError> {
        let tcb_info = self.get(format!("{url}/tdx/certification/v4/tcb?fmspc={fmspc}")).await?;
        let qe_identity = self.get(format!("{url}/tdx/certification/v4/qe/identity")).await?;
        let pck_list = self.get(format!("{url}/sgx/certification/v4/pckcrl?ca={}&encoding=der", ca.as_str())).await?;
        let mirrored = format!("{url}/sgx/certification/v4/rootcacrl");
        let root_list = self.get(if url == INTEL_URL { INTEL_ROOT_LIST.into() } else { mirrored }).await?;
        let set = tdx::Collateral {
            // The second lets its list be verified where no quote is at hand.
            tcb_signing_chain: vec![
                signer(&tcb_info, "TCB-Info-Issuer-Chain")?,
                signer(&pck_list, "SGX-PCK-CRL-Issuer-Chain")?,
            ],
            revocation_lists: vec![revocation_list(&root_list)?, revocation_list(&pck_list)?],
            tcb_info: tcb_info.body,
            qe_identity: qe_identity.body,
        };
        Ok(Collateral { intel: vec![set], ..Collateral::default() })
    }

    async fn get(&self, url: String) -> Result<Reply, FetchError> {
        let request = Request::get(url);
        sleep(self.pause).await;
        let reply =
            self.client.send_retrying(&request, self.retry, Reply::is_transient).await.map_err(FetchError::down)?;
        let failure = if reply.is_transient() { FetchError::down } else { FetchError::from };
        reply.success().with_context(|| request.to_string()).map_err(failure)
    }
}

/// The first certificate of the percent-encoded PEM text in a header. The root after it is of no use.
fn signer(reply: &Reply, header: &str) -> Result<Vec<u8>> {
    let Some(value) = reply.header(header) else { bail!("the reply lacks the header {header}") };
    let pem: Vec<u8> = percent_decode_str(value).collect();
    let chain = parse_certificates(&pem).with_context(|| format!("the header {header}"))?;
    Ok(chain.into_iter().next().unwrap_or_default())
}

/// A PCCS sends hex.
fn revocation_list(reply: &Reply) -> Result<Vec<u8>> {
    Ok(parse_revocation_list(hex::decode(reply.body.trim_ascii()).as_deref().unwrap_or(&reply.body))?)
}
