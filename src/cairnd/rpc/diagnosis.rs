//! A node's logs and its report.

use std::sync::Arc;

use cairn_api::{self as api, diagnosis_server};
use futures::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};

use super::{access, audit, open};
use crate::Agent;
use crate::diagnosis::reading::Reader;
use crate::diagnosis::report;

/// The longest name of a pod fits.
const MAX_REQUEST: usize = 4 << 10;

pub struct DiagnosisService(Arc<Agent>);

pub fn server(agent: &Arc<Agent>) -> diagnosis_server::DiagnosisServer<DiagnosisService> {
    diagnosis_server::DiagnosisServer::new(DiagnosisService(agent.clone())).max_decoding_message_size(MAX_REQUEST)
}

#[tonic::async_trait]
impl diagnosis_server::Diagnosis for DiagnosisService {
    type ReadLogsStream = BoxStream<'static, Result<api::LogChunk, Status>>;

    async fn read_logs(
        &self,
        request: Request<api::ReadLogsRequest>,
    ) -> Result<Response<Self::ReadLogsStream>, Status> {
        let (caller, request) = open(request)?;
        access::check_log(&self.0, &caller, &request.service)
            .inspect_err(|status| audit::Call::new(&self.0, access::READ_LOGS, Some(&caller)).refuse(status))?;
        let reader = Reader::open(self.0.clone(), request).await?;
        let chunks = stream::unfold(reader, |mut reader| async move {
            let chunk = reader.next_chunk().await?;
            Some((chunk, reader))
        });
        Ok(Response::new(chunks.map(Ok).boxed()))
    }

    async fn get_report(&self, _: Request<api::GetReportRequest>) -> Result<Response<api::NodeReport>, Status> {
        Ok(Response::new(report::gather(&self.0).await))
    }
}
