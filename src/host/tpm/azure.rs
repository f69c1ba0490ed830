//! The hardware report that Azure's paravisor gives out through its TPM.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};

use super::Tpm;
use super::nv::{self, Access, Index};

const REPORT_INDEX: u32 = 0x0140_0001;
const INPUT_INDEX: u32 = 0x0140_0002;
const INPUT_BYTES: u16 = 64;
/// The paravisor renews its report at most every two seconds, and until then gives the old one without an error.
const PAUSE: Duration = Duration::from_millis(700);
const ATTEMPTS: usize = 12;

impl Tpm {
    /// A report whose claims hold `data`.
    pub fn paravisor_report(&self, data: &[u8; INPUT_BYTES as usize]) -> Result<Vec<u8>> {
        let wanted = hex::encode(data);
        self.sequence(|context| {
            let input = match Index::find(context, INPUT_INDEX, Access::Owner)? {
                Some(input) => input,
                None => Index::define(context, INPUT_INDEX, INPUT_BYTES, Access::Owner, None)?,
            };
            input.write(context, data)?;
            for _ in 0..ATTEMPTS {
                let report = nv::read(context, REPORT_INDEX, Access::Owner)?;
                let report = report.context("the TPM has none; on Azure a node must be a confidential VM")?;
                if report.windows(wanted.len()).any(|text| text.eq_ignore_ascii_case(wanted.as_bytes())) {
                    return Ok(report);
                }
                sleep(PAUSE);
            }
            bail!("it was not renewed in {ATTEMPTS} reads")
        })
        .context("cannot get the paravisor's report")
    }
}
