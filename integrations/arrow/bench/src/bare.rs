//! Arrow's stream format on a blocking socket: no channels, checksum, flow control or replay. The readers validate.

use crate::Tally;
use arrow_buffer::{Buffer, MutableBuffer};
use arrow_ipc::reader::{StreamReader, read_record_batch};
use arrow_ipc::writer::{StreamEncoder, StreamWriter};
use std::collections::HashMap;
use std::io::{BufReader, BufWriter, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

const BUFFER: usize = 256 * 1024;

fn connect(send: impl FnOnce(TcpStream) + Send, receive: impl FnOnce(TcpStream)) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sending = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    sending.set_nodelay(true).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| send(sending));
        receive(listener.accept().unwrap().0);
    });
}

pub fn run_buffered(tally: &mut Tally<'_>) {
    let (table, passes) = tally.input();
    let send = |socket| {
        let mut writer = StreamWriter::try_new(BufWriter::with_capacity(BUFFER, socket), &table.schema()).unwrap();
        table.repeated(passes).for_each(|batch| writer.write(batch).unwrap());
        writer.finish().unwrap();
    };
    connect(send, |socket| {
        let reader = StreamReader::try_new(BufReader::with_capacity(BUFFER, socket), None).unwrap();
        reader.for_each(|batch| tally.add(&batch.unwrap()));
    });
}

pub fn run_direct(tally: &mut Tally<'_>) {
    let (table, passes) = tally.input();
    let send = |socket: TcpStream| {
        let mut encoder = StreamEncoder::try_new(&table.schema()).unwrap();
        let (mut gathered, mut size) = (Vec::new(), 0);
        for batch in table.repeated(passes) {
            let buffers = encoder.encode(batch).unwrap();
            size += buffers.iter().map(Buffer::len).sum::<usize>();
            gathered.extend(buffers);
            if size >= BUFFER {
                write_all(&socket, &gathered);
                (gathered, size) = (Vec::new(), 0);
            }
        }
        gathered.extend(encoder.finish().unwrap());
        write_all(&socket, &gathered);
    };
    connect(send, |socket| {
        // A read of a large body passes this buffer by, and small messages share a system call.
        let capacity = if table.bytes() / table.batches.len() < 64 * 1024 { BUFFER } else { 1024 };
        let mut socket = BufReader::with_capacity(capacity, socket);
        let (schema, mut metadata, mut room) = (table.schema(), Vec::new(), MutableBuffer::new(0));
        loop {
            let mut prefix = [[0; 4]; 2];
            socket.read_exact(prefix.as_flattened_mut()).unwrap();
            metadata.resize(u32::from_le_bytes(prefix[1]) as usize, 0);
            if metadata.is_empty() {
                return;
            }
            socket.read_exact(&mut metadata).unwrap();
            let message = arrow_ipc::root_as_message(&metadata).unwrap();
            let Some(header) = message.header_as_record_batch() else { continue };
            room.resize(message.bodyLength() as usize, 0);
            socket.read_exact(&mut room).unwrap();
            let body = Buffer::from(room);
            let batch = read_record_batch(&body, header, schema.clone(), &HashMap::new(), None, &message.version());
            tally.add(&batch.unwrap());
            room = body.into_mutable().unwrap();
        }
    });
}

fn write_all(mut socket: &TcpStream, buffers: &[Buffer]) {
    let mut slices: Vec<_> =
        buffers.iter().filter(|buffer| !buffer.is_empty()).map(|buffer| IoSlice::new(buffer)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let written = socket.write_vectored(rest).unwrap();
        IoSlice::advance_slices(&mut rest, written);
    }
}
