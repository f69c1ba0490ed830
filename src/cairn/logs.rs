//! `cairn logs`: the output of a node's services.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use cairn_api as api;
use cairn_api::read_logs_request::Since;
use cairn_channel::Unreachable;
use clap::Args;
use prost::Message;
use serde_json::json;
use tokio::time::timeout;

use super::cluster::{CALL_LIMIT, error_of};
use super::context::Context;
use super::inspect::{self, Client};
use super::output::Output;
use super::{direct, times};

#[derive(Args)]
pub struct Arguments {
    /// A member's name, or any node's endpoint
    node: String,
    /// Such as agent, kernel, kubelet or kube-apiserver [default: all]
    service: Option<String>,
    /// Go on printing new lines
    #[arg(long, short, conflicts_with = "previous")]
    follow: bool,
    /// Only lines since a time, such as 2026-01-31T08:00:00Z, or of the last 30s, 10m, 2h or 1d
    #[arg(long, value_name = "TIME", value_parser = times::since)]
    since: Option<Since>,
    /// Only the last lines of each log
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// The logs of the boot before this one
    #[arg(long)]
    previous: bool,
}

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let Arguments { node, service, follow, since, tail, previous } = arguments;
    let request = api::ReadLogsRequest { service: service.unwrap_or_default(), follow, previous, tail, since };
    let mut client = inspect::reach(&node, context).await?;
    if follow {
        return print_as_they_come(&mut client, request, &context.output).await;
    }
    let logs = read(&mut client, request).await?;
    context.output.result(&json!({ "logs": logs }), concatenate(&logs))
}

/// Each log as text, by its name.
pub async fn read(client: &mut Client, request: api::ReadLogsRequest) -> Result<BTreeMap<String, String>> {
    let mut chunks = direct::reply(client.read_logs(request)).await?;
    let all = async {
        let (mut logs, mut bytes) = (BTreeMap::<String, String>::new(), 0);
        while let Some(chunk) = chunks.message().await.map_err(error_of)? {
            bytes += chunk.encoded_len();
            ensure!(bytes <= api::MAX_REPLY_BYTES, "the node sends more than its logs can hold");
            logs.entry(chunk.service).or_default().extend(chunk.lines.into_iter().map(|line| line.text + "\n"));
        }
        anyhow::Ok(logs)
    };
    timeout(CALL_LIMIT, all)
        .await
        .map_err(|_| Unreachable("the node does not finish sending its logs; ask for less with --tail".into()))?
}

async fn print_as_they_come(client: &mut Client, request: api::ReadLogsRequest, output: &Output) -> Result<()> {
    let mut chunks = direct::reply(client.read_logs(request)).await?;
    while let Some(api::LogChunk { service, lines }) = chunks.message().await.map_err(error_of)? {
        for api::LogLine { time_micros, text, .. } in lines {
            let value = json!({ "service": service, "time": times::date(time_micros / 1_000_000), "text": text });
            if !output.item(&value, format!("{service}: {text}"))? {
                return Ok(());
            }
        }
    }
    bail!(Unreachable("the node stopped sending its logs; run this again, or see `cairn status`".into()))
}

pub fn concatenate(logs: &BTreeMap<String, String>) -> String {
    logs.iter().map(|(service, text)| format!("==> {service} <==\n{}\n\n", text.trim_end())).collect()
}
