//! Encodes a stream's backlog on several threads, and delivers the results in order.
//!
//! The main stream reads the log, and cuts it into segments at transaction boundaries. A fork of
//! the stream decodes each segment into a [`SegmentEncoder`]. Whatever a fork cannot finish, such
//! as an error, a missing schema or a change that the encoder declines, the consumer gets from that
//! fork one change at a time. Any other transaction waits for the segments before it.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use binlog::position::LogOffset;

use super::segment::{SEGMENT_LEN_MAX, SEGMENT_LEN_MIN, Segment};
use super::{Change, ChangeStream, ResumeToken, StopCondition, StreamError, StreamStep};
use crate::memory::Reservation;

/// Segments are sized to give about this much output.
const OUTPUT_LEN_GOAL: usize = 768 << 10;
/// The rest of a segment that gives more is left to the consumer.
const OUTPUT_LEN_MAX: usize = 4 << 20;
/// How much of the log is read without segments after one that was mostly filtered out. Skipping
/// its transactions twice costs more than the threads save.
const SERIAL_LEN: u64 = 16 << 20;

/// Encodes the changes of one segment after another. Each fork has its own.
pub trait SegmentEncoder: Any + Send {
    /// Discards the output. It is called on the consumer's thread, in the order of the segments.
    fn begin(&mut self);

    /// Adds the whole change, or returns false to leave it and the rest to the consumer.
    fn encode(&mut self, change: &Change<'_>) -> bool;

    /// Its segment is the next to be delivered.
    fn announce(&mut self) {}

    /// The bytes of output since [`SegmentEncoder::begin`].
    fn output_len(&self) -> usize;
}

/// Makes an encoder for a new fork.
pub type EncoderFactory = Box<dyn Fn() -> Box<dyn SegmentEncoder> + Send>;

/// The threads that help consumers to encode.
#[derive(Debug, Clone, Copy)]
pub struct EncoderThreads {
    pub count: usize,
    /// Has one of them run the job soon, or drops it.
    pub spawn: fn(Box<dyn FnOnce() + Send>),
}

/// What the driver of a [`ParallelStream`] must do next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ParallelStep {
    /// [`ParallelStream::encoded`] has the next changes. There may be none.
    Encoded,
    /// Let the thread do other work.
    Pause,
    /// As for a [`ChangeStream`]. Supply batches to [`ParallelStream::main`], and call
    /// [`ParallelStream::drain`] if there is none.
    Stream(StreamStep),
}

/// A [`ChangeStream`] that can work ahead of its consumer. It does not until it has encoders.
pub struct ParallelStream {
    main: ChangeStream,
    forks: Option<Box<Forks>>,
}

struct Forks {
    threads: EncoderThreads,
    new_encoder: EncoderFactory,
    #[expect(
        clippy::vec_box,
        reason = "a fork is large, and moves with each of its jobs"
    )]
    idle: Vec<Box<Fork>>,
    /// The undelivered segments with their starts, in order.
    queue: VecDeque<(LogOffset, Arc<Mutex<Option<Job>>>)>,
    /// The segment that is being delivered.
    current: Option<Job>,
    /// A step of the main stream that waits for the queue.
    held: Option<Result<ParallelStep, StreamError>>,
}

struct Fork {
    stream: ChangeStream,
    encoder: Box<dyn SegmentEncoder>,
}

struct Job {
    fork: Box<Fork>,
    segment: Segment,
    /// Set once it has run, and until the consumer moves on: the token after its output.
    encoded_to: Option<ResumeToken>,
    /// Whether the fork's current change is neither encoded nor delivered.
    has_declined: bool,
}

impl Job {
    /// Returns false if it has run before.
    fn run(&mut self) -> bool {
        if self.encoded_to.is_some() {
            return false;
        }
        let Fork { stream, encoder } = &mut *self.fork;
        let mut token = stream.token();
        let encode =
            |change: &Change<'_>| encoder.output_len() <= OUTPUT_LEN_MAX && encoder.encode(change);
        match stream.run(&mut token, encode) {
            Ok(StreamStep::Change) => self.has_declined = true,
            Ok(StreamStep::Read) => token = stream.token(),
            // The stream repeats these for the consumer.
            Ok(StreamStep::Wait | StreamStep::ReadFrom(_)) | Err(_) => {}
        }
        self.encoded_to = Some(token);
        true
    }
}

/// Returns false if another thread runs the job, or has.
fn try_run(job: &Mutex<Option<Job>>) -> bool {
    (job.try_lock()).is_ok_and(|mut it| it.as_mut().is_some_and(Job::run))
}

impl ParallelStream {
    pub fn new(main: ChangeStream) -> Self {
        Self { main, forks: None }
    }

    /// Encodes the transactions that end by `limit` in segments, with the help of `threads`. Call it once.
    pub fn set_encoders(
        &mut self,
        threads: EncoderThreads,
        new_encoder: EncoderFactory,
        limit: LogOffset,
    ) {
        self.main.segments.allowed = LogOffset::default()..limit;
        self.main.segments.backlog_min = SEGMENT_LEN_MIN as u64;
        self.main.segments.len_goal = SEGMENT_LEN_MAX / 4;
        self.forks = Some(Box::new(Forks {
            threads,
            new_encoder,
            idle: Vec::new(),
            queue: VecDeque::new(),
            current: None,
            held: None,
        }));
    }

    /// While suspended it starts no segments, and delivers those that it has started.
    pub fn set_suspended(&mut self, is_suspended: bool) {
        self.main.segments.is_suspended = is_suspended;
    }

    /// The stream that reads the log. It may be ahead of the consumer.
    pub fn main(&mut self) -> &mut ChangeStream {
        &mut self.main
    }

    /// The stream whose changes the consumer is getting.
    #[inline]
    pub fn current(&self) -> &ChangeStream {
        self.job().map_or(&self.main, |it| &it.fork.stream)
    }

    #[inline]
    fn job(&self) -> Option<&Job> {
        self.forks.as_ref()?.current.as_ref()
    }

    /// As [`ChangeStream::change`].
    #[inline]
    pub fn change(&self) -> Change<'_> {
        self.current().change()
    }

    /// Resumes after what the last step has announced.
    #[inline]
    pub fn token(&self) -> ResumeToken {
        let Some(forks) = &self.forks else {
            return self.main.token();
        };
        if let Some(job) = &forks.current {
            return job.encoded_to.unwrap_or_else(|| job.fork.stream.token());
        }
        let queued = forks.queue.front().map(|(start, _)| *start);
        (queued.or_else(|| self.main.segments.start()))
            .map_or(self.main.token(), ResumeToken::before)
    }

    /// As [`ChangeStream::is_beyond`]. `until` must not come before the limit of the encoders.
    #[inline]
    pub fn is_beyond(&self, until: &StopCondition) -> bool {
        self.job().is_none() && !self.main.segments.is_busy() && self.main.is_beyond(until)
    }

    /// The encoder that the last [`ParallelStep::Encoded`] announced. `E` is the factory's type.
    pub fn encoded<E: SegmentEncoder>(&mut self) -> &mut E {
        let encoder: &mut dyn Any = &mut *self.announced().fork.encoder;
        (encoder.downcast_mut()).expect("the consumer has made the encoder")
    }

    /// For a consumer that keeps the announced output: the memory that is reserved for it.
    pub fn take_memory(&mut self) -> Reservation {
        self.announced().segment.memory.take()
    }

    /// Discards the announced output. Its changes come again, one at a time.
    pub fn reject_encoded(&mut self) {
        let job = self.announced();
        job.fork.stream.load(&job.segment);
        (job.encoded_to, job.has_declined) = (None, false);
    }

    fn announced(&mut self) -> &mut Job {
        let job = self.forks.as_mut().and_then(|it| it.current.as_mut());
        job.expect("the last step has announced a segment")
    }

    /// Call it if the batch that the stream asks for cannot be supplied now. If it returns true,
    /// there are more changes before that batch.
    pub fn drain(&mut self) -> bool {
        let (Some(forks), true) = (&mut self.forks, self.main.segments.is_busy()) else {
            return false;
        };
        self.main.segments.close();
        forks.held = Some(Ok(ParallelStep::Pause));
        true
    }

    /// As [`ChangeStream::check_rules`]. Nothing may be left to drain.
    pub fn check_rules(&self) {
        let idle = self.forks.iter().flat_map(|it| &it.idle);
        self.main.check_rules_with(idle.map(|it| &it.stream));
    }

    /// After an error it repeats that error, and a new stream can retry from
    /// [`ParallelStream::token`]. It may block while another thread finishes one segment.
    #[inline]
    pub fn advance(&mut self) -> Result<ParallelStep, StreamError> {
        match &mut self.forks {
            None => step_of(&mut self.main),
            Some(forks) => forks.advance(&mut self.main),
        }
    }
}

#[inline]
fn step_of(stream: &mut ChangeStream) -> Result<ParallelStep, StreamError> {
    let step = stream.advance_or_pause()?;
    Ok(step.map_or(ParallelStep::Pause, ParallelStep::Stream))
}

impl Forks {
    fn advance(&mut self, main: &mut ChangeStream) -> Result<ParallelStep, StreamError> {
        if let Some(job) = &mut self.current {
            job.encoded_to = None;
            if std::mem::take(&mut job.has_declined) {
                return Ok(ParallelStep::Stream(StreamStep::Change));
            }
            match step_of(&mut job.fork.stream)? {
                ParallelStep::Stream(StreamStep::Read) => {}
                step => return Ok(step),
            }
            self.idle.extend(self.current.take().map(|it| it.fork));
        }
        loop {
            while let Some(segment) = main.segments.take() {
                self.submit(main, segment);
            }
            if let Some(mut job) = self.take_finished() {
                main.segments.has_undelivered = !self.queue.is_empty();
                adapt(main, &job);
                job.fork.encoder.announce();
                self.current = Some(job);
                return Ok(ParallelStep::Encoded);
            }
            if let Some(step) = self.held.take() {
                return step;
            }
            match step_of(main) {
                Ok(ParallelStep::Pause) if main.segments.has_closed() => {}
                step @ Ok(ParallelStep::Stream(StreamStep::Read | StreamStep::ReadFrom(_))) => {
                    return step;
                }
                step if !main.segments.is_busy() => return step,
                step => {
                    main.segments.close();
                    self.held = Some(step);
                }
            }
        }
    }

    fn submit(&mut self, main: &mut ChangeStream, segment: Segment) {
        let mut fork = self.idle.pop().unwrap_or_else(|| {
            let (stream, encoder) = (main.fork(), (self.new_encoder)());
            Box::new(Fork { stream, encoder })
        });
        fork.stream.load(&segment);
        fork.encoder.begin();
        let (start, is_awaited) = (segment.start, self.held.is_some() && self.queue.is_empty());
        let job = Arc::new(Mutex::new(Some(Job {
            fork,
            segment,
            encoded_to: None,
            has_declined: false,
        })));
        if !is_awaited && self.threads.count > 0 {
            let job = Arc::downgrade(&job);
            (self.threads.spawn)(Box::new(move || _ = job.upgrade().map(|it| try_run(&it))));
        }
        self.queue.push_back((start, job));
        main.segments.has_undelivered = true;
    }

    /// The first job, if it has finished or the main stream must wait for it.
    fn take_finished(&mut self) -> Option<Job> {
        let must_wait = self.held.is_some() || self.queue.len() > 3 * self.threads.count;
        let (_, first) = self.queue.front()?;
        let try_take = || (first.try_lock().ok()?).take_if(|it| it.encoded_to.is_some());
        let mut finished = try_take();
        if must_wait {
            // Help instead of waiting. The other threads take the jobs from the front.
            for (_, job) in self.queue.iter().rev() {
                if finished.is_none() && try_run(job) {
                    finished = try_take();
                }
            }
            finished = finished.or_else(|| {
                let mut job = first.lock().expect("no encoder has panicked").take()?;
                job.run();
                Some(job)
            });
        }
        finished.inspect(|_| drop(self.queue.pop_front()))
    }
}

/// Sizes the next segments by the output of `job`.
fn adapt(main: &mut ChangeStream, job: &Job) {
    let (segment, output_len) = (&job.segment, job.fork.encoder.output_len());
    let len = segment.len();
    if job.encoded_to == Some(ResumeToken::before(segment.end)) && output_len < len / 4 {
        let offset = segment.end.offset + SERIAL_LEN;
        main.segments.allowed.start = LogOffset {
            offset,
            ..segment.end
        };
    }
    let len_goal = len as u64 * OUTPUT_LEN_GOAL as u64 / output_len.max(1) as u64;
    main.segments.len_goal =
        len_goal.clamp(SEGMENT_LEN_MIN as u64, SEGMENT_LEN_MAX as u64) as usize;
}
