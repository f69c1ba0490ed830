//! `cairn evidence eventlog`: what a log says was measured, and the registers that follow from it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use cairn_attest::{Bank, Event, EventLog, Refusal};
use cairn_model::Invalid;
use clap::{Args, ValueEnum};
use serde_json::{Value, json};

use super::{hex_banks, input, lines};
use crate::context::Context;

#[derive(Args)]
pub struct Arguments {
    /// Such as /sys/kernel/security/tpm0/binary_bios_measurements
    file: PathBuf,
    /// What the file is [default: told from its banks and indexes]
    #[arg(long)]
    kind: Option<Kind>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Tpm,
    Ccel,
}

pub fn run(arguments: &Arguments, context: &Context) -> Result<()> {
    let bytes = input::binary(&arguments.file)?;
    // Nothing is judged here, so a log that does not parse is only bad input.
    let unreadable = |cause: Refusal| {
        Invalid(format!("{}: {cause}; give a whole binary TPM event log, or a CCEL's data", arguments.file.display()))
    };
    let log = EventLog::parse_any_format(&bytes).map_err(unreadable)?;
    let kind = arguments.kind.unwrap_or(if log.looks_like_ccel() { Kind::Ccel } else { Kind::Tpm });

    let mut value = match kind {
        Kind::Tpm => {
            let pcrs = log.banks().iter().map(|bank| (*bank, log.replay(*bank))).collect();
            json!({ "kind": "tpm", "startup_locality": log.startup_locality(), "pcrs": hex_banks(&pcrs) })
        }
        Kind::Ccel => {
            let rtmrs = (0..).zip(log.rtmrs().map_err(unreadable)?);
            let named = rtmrs.filter_map(|(number, value)| Some((format!("rtmr{number}"), hex::encode(value?))));
            json!({ "kind": "ccel", "rtmrs": named.collect::<BTreeMap<_, _>>() })
        }
    };
    value["format"] = if log.is_crypto_agile() { "crypto-agile" } else { "sha1-legacy" }.into();

    let records = log.records();
    let shown = log.banks().iter().copied().min_by_key(|bank| *bank != Bank::Sha256);
    let listing: String = records.iter().map(|record| record_lines(record, kind, shown)).collect();
    let text = format!("{listing}\n{}", lines("", &value));
    value["events"] = records.iter().map(|record| record_json(record, kind, log.banks())).collect();
    context.output.result(&value, text)
}

fn record_json(record: &Event, kind: Kind, banks: &[Bank]) -> Value {
    let digests = banks.iter().filter_map(|bank| Some((bank.name(), hex::encode(record.digest(*bank)?))));
    json!({
        "number": record.number,
        "index": record.pcr,
        "register": register(record, kind),
        "type": record.type_name(),
        "digests": digests.collect::<BTreeMap<_, _>>(),
        "description": record.description(),
        "data": hex::encode(record.data),
        "data_matches": record.data_matches(),
    })
}

fn record_lines(record: &Event, kind: Kind, bank: Option<Bank>) -> String {
    let (number, name, description) = (record.number, record.type_name(), record.description());
    let Some(register) = register(record, kind) else { return format!("{number:4}  -      {name}  {description}\n") };
    let digest = bank.and_then(|bank| Some(format!("{}:{}", bank.name(), hex::encode(record.digest(bank)?))));
    let verdict = match record.data_matches() {
        Some(true) => "  (matches the data)",
        Some(false) => "  (DOES NOT MATCH the data)",
        None => "",
    };
    format!("{number:4}  {register:5}  {name}  {description}\n{:13}{}{verdict}\n", "", digest.unwrap_or_default())
}

/// Where the record was extended, if it was.
fn register(record: &Event, kind: Kind) -> Option<String> {
    record.is_extended().then(|| match (kind, record.pcr) {
        (Kind::Tpm, pcr) => format!("pcr{pcr}"),
        (Kind::Ccel, 0) => "mrtd".into(),
        (Kind::Ccel, index) => format!("rtmr{}", index - 1),
    })
}
