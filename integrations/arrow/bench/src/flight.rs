//! Arrow Flight's `DoGet` on tonic, with large windows and frames, and with no splitting of batches.

use crate::Tally;
use arrow_array::RecordBatch;
use arrow_flight::encode::{DictionaryHandling, FlightDataEncoderBuilder};
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::*;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use std::result::Result;
use std::sync::Arc;
use std::thread;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

const FRAME: u32 = 1 << 20;
const MESSAGE: usize = 64 << 20;

fn runtime(threads: usize) -> Runtime {
    let mut builder = if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(threads).enable_all().build().unwrap()
}

pub fn run(tally: &mut Tally<'_>, threads: usize, window: u32) {
    let (table, passes) = tally.input();
    let service = FlightServiceServer::new(Source { batches: table.batches.clone(), passes });
    let (serving, (stop, stopped)) = (runtime(threads), tokio::sync::oneshot::channel::<()>());
    let incoming = serving.block_on(async { TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap() });
    let address = incoming.local_addr().unwrap();
    let server = Server::builder().max_frame_size(FRAME).add_service(service);
    let server = server.serve_with_incoming_shutdown(incoming.with_nodelay(Some(true)), async { _ = stopped.await });

    thread::scope(|scope| {
        scope.spawn(|| serving.block_on(server).unwrap());
        runtime(threads).block_on(async {
            let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
            let endpoint = endpoint.initial_stream_window_size(window).initial_connection_window_size(window);
            let channel = endpoint.max_frame_size(FRAME).tcp_nodelay(true).connect().await.unwrap();
            let client = FlightServiceClient::new(channel).max_decoding_message_size(MESSAGE);
            let mut batches = FlightClient::new_from_inner(client).do_get(Ticket::new("")).await.unwrap();
            while let Some(batch) = batches.next().await {
                tally.add(&batch.unwrap());
            }
        });
        drop(stop);
    });
}

struct Source {
    batches: Arc<[RecordBatch]>,
    passes: usize,
}

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = BoxStream<'static, Result<T, Status>>;

macro_rules! only_do_get {
    ($($method:ident($request:ty) -> $response:ty;)*) => {
        #[tonic::async_trait]
        impl FlightService for Source {
            type HandshakeStream = Answers<HandshakeResponse>;
            type ListFlightsStream = Answers<FlightInfo>;
            type DoGetStream = Answers<FlightData>;
            type DoPutStream = Answers<PutResult>;
            type DoExchangeStream = Answers<FlightData>;
            type DoActionStream = Answers<arrow_flight::Result>;
            type ListActionsStream = Answers<ActionType>;

            async fn do_get(&self, _: Request<Ticket>) -> Answer<Self::DoGetStream> {
                let batches = self.batches.clone();
                let turns = 0..batches.len() * self.passes;
                let input = stream::iter(turns.map(move |turn| Ok(batches[turn % batches.len()].clone())));
                let encoder = FlightDataEncoderBuilder::new().with_max_flight_data_size(MESSAGE);
                let encoder = encoder.with_dictionary_handling(DictionaryHandling::Resend);
                Ok(Response::new(encoder.build(input).map_err(Status::from).boxed()))
            }

            $(async fn $method(&self, _: Request<$request>) -> Answer<$response> {
                Err(Status::unimplemented(stringify!($method)))
            })*
        }
    };
}

only_do_get! {
    handshake(Streaming<HandshakeRequest>) -> Self::HandshakeStream;
    list_flights(Criteria) -> Self::ListFlightsStream;
    get_flight_info(FlightDescriptor) -> FlightInfo;
    poll_flight_info(FlightDescriptor) -> PollInfo;
    get_schema(FlightDescriptor) -> SchemaResult;
    do_put(Streaming<FlightData>) -> Self::DoPutStream;
    do_exchange(Streaming<FlightData>) -> Self::DoExchangeStream;
    do_action(Action) -> Self::DoActionStream;
    list_actions(Empty) -> Self::ListActionsStream;
}
