//! Scripted peers that offer shared memory, or take it up, and then misbehave.

use crate::mock::{self, Listener, Peer};
use crate::rig::{SOURCE, TASK, assert_flows, client_config, ms, next_loss, quiet_link};
use crate::support::{DEADLINE, serve, take_payloads, wait_until};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::task::Poll;
use taskwire::internals::ring::{
    Allocated, CLIENT_RING, Mappings, Memory, Rings, SERVER_RING, Word, Words, address_of, pass, receive,
};
use taskwire::internals::wire::{
    ChannelNumber, FrameKind, Hello, LinkMessage, Offer, Options, Places, Record, Welcome,
};
use taskwire::{IConnection, LinkConfig, LostReason, Server, ServerConfig, TaskId};

fn link() -> LinkConfig {
    quiet_link().shared_memory(true)
}

#[track_caller]
fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut outcome = Poll::Pending;
    wait_until("the other side acts", || {
        outcome = match attempt() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            other => Poll::Ready(other),
        };
        outcome.is_ready()
    });
    let Poll::Ready(outcome) = outcome else { unreachable!() };
    outcome
}

/// A blocking stream over the rings.
struct Shared {
    rings: Rings<Mappings>,
    bell: UnixStream,
}

impl Shared {
    fn ring(&self) {
        _ = (&self.bell).write(&[0]);
    }

    fn has_ended(&self) -> bool {
        !matches!((&self.bell).read(&mut [0; 256]).map_err(|error| error.kind()), Ok(1..) | Err(ErrorKind::WouldBlock))
    }
}

impl Read for Shared {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        patiently(|| {
            let has_ended = self.has_ended();
            self.rings.read(&mut [IoSliceMut::new(buffer)]).or_else(|error| if has_ended { Ok(0) } else { Err(error) })
        })
    }
}

impl Write for Shared {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        patiently(|| self.rings.write(&[IoSlice::new(bytes)])).inspect(|_| self.ring())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A client that has said hello with an offer.
struct Offering {
    tcp: Peer,
    socket: UnixListener,
    offer: Offer,
}

impl Offering {
    fn to(server: &Server) -> Self {
        let mut tcp = Peer::connect(server.local_addr());
        let ends = Offer::ends(tcp.stream.local_addr().unwrap(), server.local_addr());
        let offer = Offer { name: fastrand::u128(..), server_proof: 1, client_proof: 2, ends };
        let socket = UnixListener::bind_addr(&address_of(&offer).unwrap()).unwrap();
        socket.set_nonblocking(true).unwrap();
        tcp.say_hello(&Hello { offer: Some(offer), options: UNCHECKED, ..mock::hello() });
        Self { tcp, socket, offer }
    }

    /// The bell, once the server has proved itself.
    fn taken_up(&self) -> UnixStream {
        let (bell, _) = patiently(|| self.socket.accept()).unwrap();
        bell.set_nonblocking(true).unwrap();
        let [] = patiently(|| receive(&bell, self.offer.server_proof)).unwrap();
        bell
    }

    fn answer(&self) -> Peer<Shared> {
        let (bell, memory) = (self.taken_up(), Allocated::new().unwrap());
        pass(&bell, self.offer.client_proof, &memory.files()).unwrap();
        assert_eq!(patiently(|| (&bell).read(&mut [0])).unwrap(), 1);
        let mut peer = Peer::over(Shared { rings: Rings::new(memory.confirm().unwrap()), bell });
        assert_eq!(peer.answer().unwrap().options, UNCHECKED);
        peer
    }

    #[track_caller]
    fn expect_tcp(&mut self) {
        assert_eq!(self.tcp.answer().unwrap().options, Options::default());
    }
}

const UNCHECKED: Options = Options { no_body_crc: true, lz4: false };

/// Sends one message on a new channel.
fn start_sending(peer: &mut Peer<Shared>, task: TaskId) {
    peer.send(&[mock::ask(task), mock::open(0, task)]);
    peer.expect(|message| matches!(message, LinkMessage::Grant(_, grant) if grant.data > 0).then_some(()));
    peer.send(&[Record::Segment { channel: ChannelNumber(0), run: b"\x06intact" }]);
}

#[test]
fn nonsense_in_a_ring_or_its_positions_costs_only_its_own_session() {
    let (context, server) = serve(ServerConfig::new().link(link()));
    let (queue, victim) = (server.register_queue(TASK).unwrap(), server.register_queue(TaskId(8)).unwrap());
    let bystander = context.connect_async_with(server.local_addr(), client_config(link())).unwrap();
    assert_flows(&bystander, &queue);
    for seed in 0..30 {
        let (offering, mut random) = (Offering::to(&server), fastrand::Rng::with_seed(seed));
        let mut peer = offering.answer();
        start_sending(&mut peer, victim.task());
        assert_eq!(take_payloads(&victim, 1), [b"intact"]);
        let words = peer.stream.rings.memory().words().clone();
        wait_until("the server hangs up", || {
            match random.choice([Word::Written, Word::Read, Word::AwaitsWritten, Word::AwaitsRead]).unwrap() {
                _ if seed % 3 == 0 => peer.write(&random.u128(..).to_le_bytes()),
                word => words.store(word, random.u32(..) >> random.u32(..32)),
            }
            peer.stream.ring();
            assert_flows(&bystander, &queue);
            peer.stream.has_ended()
        });
        server.stats().peers.iter().skip(1).for_each(|it| _ = server.evict_session(&it.peer));
        assert!(matches!(next_loss(&victim), LostReason::Evicted | LostReason::Violation(_)));
    }
    assert_eq!((bystander.stats().shared_memory_sessions, bystander.stats().resumes), (1, 0));
}

#[test]
fn what_a_client_wrote_before_it_died_is_read_even_if_it_never_rang() {
    let (_context, server) = serve(ServerConfig::new().link(link()));
    let (queue, offering) = (server.register_queue(TASK).unwrap(), Offering::to(&server));
    let mut peer = offering.answer();
    start_sending(&mut peer, TASK);
    assert_eq!(take_payloads(&queue, 1), [b"intact"]);
    let last = mock::data_frame(3, &[Record::Segment { channel: ChannelNumber(0), run: b"\x04last" }]);
    peer.stream.rings.write(&[IoSlice::new(&last), IoSlice::new(&last[..20])]).unwrap();
    drop((peer, offering));
    assert_eq!(take_payloads(&queue, 1), [b"last"]);
}

#[test]
fn memory_that_could_raise_a_signal_or_a_wrong_proof_leaves_the_session_on_tcp() {
    let (_context, server) = serve(ServerConfig::new().link(link()));
    let (long, short) = (4096 + CLIENT_RING, 4096 + SERVER_RING);
    let all = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL;
    let file = |written, len: usize, seals| {
        let file = fs::memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        let mut file = std::fs::File::from(file);
        file.write_all(&vec![0; written]).and_then(|()| file.set_len(len as u64)).unwrap();
        // Blocks beyond its end must not pass for those that it lacks.
        fs::fallocate(&file, FallocateFlags::KEEP_SIZE, len as u64, len as u64).unwrap();
        fs::fcntl_add_seals(&file, seals).unwrap();
        OwnedFd::from(file)
    };
    let (own, blank) = (|| file(long, long, all), || file(short, short, SealFlags::empty()));
    let cases = [
        (file(long, long, all - SealFlags::SHRINK), blank(), 2),
        (file(long, long, all - SealFlags::FUTURE_WRITE), blank(), 2),
        (file(4096, 4096, all), blank(), 2),
        (file(4096, long, all), blank(), 2),
        (tempfile::tempfile().unwrap().into(), blank(), 2),
        (own(), file(4096, 4096, SealFlags::empty()), 2),
        (own(), file(4096, short, SealFlags::empty()), 2),
        (own(), file(short, short, SealFlags::SEAL), 2),
        (own(), tempfile::tempfile().unwrap().into(), 2),
        (own(), blank(), 3),
    ];
    for (own, blank, proof) in cases {
        let mut offering = Offering::to(&server);
        let bell = offering.taken_up();
        pass(&bell, proof, &[own.as_fd(), blank.as_fd()]).unwrap();
        offering.expect_tcp();
    }
    let (offering, theirs) = (Offering::to(&server), blank());
    let bell = offering.taken_up();
    pass(&bell, 2, &[own().as_fd(), theirs.as_fd()]).unwrap();
    wait_until("files without those faults are taken", || server.stats().shared_memory_sessions == 1);

    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    assert!(fs::ftruncate(&theirs, 0).is_err() && fs::fallocate(&theirs, punch, 0, 4096).is_err());
}

#[test]
fn a_client_that_declines_or_never_answers_is_welcomed_on_tcp() {
    let (_context, server) = serve(ServerConfig::new().link(link()));
    let mut declining = Offering::to(&server);
    drop(declining.taken_up());
    declining.expect_tcp();

    let (_context, server) = serve(ServerConfig::new().link(link().handshake_timeout(ms(2000))));
    Offering::to(&server).expect_tcp();
}

/// Reads a real client's offer.
fn offer_of(tcp: &mut Peer) -> Offer {
    Hello::decode(&tcp.frame().unwrap().1).unwrap().offer.unwrap()
}

/// Calls the client as a server does, with `proof`.
fn take_up(offer: &Offer, proof: u128) -> UnixStream {
    let bell = UnixStream::connect_addr(&address_of(offer).unwrap()).unwrap();
    pass(&bell, proof, &[]).and_then(|()| bell.set_nonblocking(true)).unwrap();
    bell
}

fn welcome(peer: &mut Peer<impl Read + Write>, options: Options) {
    peer.write(&[&b"TASKWIRE"[..], &Welcome { options, ..mock::welcome() }.encode().to_vec()].concat());
}

#[test]
fn a_stranger_who_has_seen_the_sockets_name_gets_no_memory() {
    let listener = Listener::new();
    let (client, mut tcp) = (listener.client(client_config(link())), listener.accept());
    let offer = offer_of(&mut tcp);
    let bell = take_up(&offer, offer.server_proof ^ 1);
    assert_eq!(patiently(|| (&bell).read(&mut [0; 16])).unwrap(), 0);
    welcome(&mut tcp, Options::default());
    wait_until("it is connected", || client.stats().connections == 1);
    assert_eq!(client.stats().shared_memory_sessions, 0);
}

#[test]
fn frames_that_went_into_a_ring_are_replayed_over_tcp_with_their_checksums() {
    let listener = Listener::new();
    let (client, mut tcp) = (listener.client(client_config(link())), listener.accept());
    let offer = offer_of(&mut tcp);
    let bell = take_up(&offer, offer.server_proof);
    let files = patiently(|| receive(&bell, offer.client_proof)).unwrap();
    let mut shared = Peer::over(Shared { rings: Rings::new(Mappings::of_server(&files).unwrap()), bell });
    welcome(&mut shared, UNCHECKED);
    let mut channel = client.channel(SOURCE, TASK).unwrap();
    channel.send_timeout(&[7; 9000], DEADLINE).unwrap();
    let mut bytes = Vec::<u8>::new();
    let mut read_until = |shared: &mut Peer<Shared>, len| {
        while bytes.len() < len {
            let mut buffer = [0; 4096];
            let count = shared.stream.read(&mut buffer).unwrap();
            assert!(count > 0, "the client hung up");
            bytes.extend(&buffer[..count]);
        }
    };
    // Its first ping, and then its request for a place.
    read_until(&mut shared, 40);
    shared.write(&mock::link_frame(&[LinkMessage::Places(
        TASK,
        Places { limit: 1, credit: 16384, ..Places::default() },
    )]));
    read_until(&mut shared, 9000);
    assert_eq!(client.stats().shared_memory_sessions, 1);

    // A server that claims to have written more than its ring holds.
    shared.stream.rings.memory().words().store(Word::Written, u32::MAX / 2);
    shared.stream.ring();
    let mut second = listener.accept();
    second.admit();
    while !matches!(second.frame().unwrap(), (FrameKind::Data, body) if body.ends_with(&[7; 9000])) {}
    assert_eq!((client.stats().shared_memory_sessions, client.stats().resumes), (0, 1));
}
