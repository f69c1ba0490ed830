//! A node's logs and its report.

use cairn_api::{self as api, diagnosis_server};
use cairn_trust::gate;
use futures::stream::{self, StreamExt};
use tonic::{Request, Response};

use super::{Replies, Reply, Target, audit, open};
use crate::diagnosis::reading::Reader;
use crate::diagnosis::report;

#[tonic::async_trait]
impl diagnosis_server::Diagnosis for Target {
    type ReadLogsStream = Replies<api::LogChunk>;

    async fn read_logs(&self, request: Request<api::ReadLogsRequest>) -> Reply<Self::ReadLogsStream> {
        let (caller, request) = open(request)?;
        gate::check_log(&caller.who, &request.service, &self.node.known(&caller.who))
            .inspect_err(|status| audit::Call::new(self, gate::READ_LOGS, &caller).refuse(status))?;
        let reader = Reader::open(self.diagnosis.clone(), request).await?;
        let chunks = stream::unfold(reader, async |mut reader| Some((reader.next_chunk().await?, reader)));
        Ok(Response::new(chunks.map(Ok).boxed()))
    }

    async fn get_report(&self, _: Request<api::GetReportRequest>) -> Reply<api::NodeReport> {
        Ok(Response::new(report::gather(&self.diagnosis).await))
    }
}
