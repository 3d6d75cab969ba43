//! A producer that queues a partition's messages in one call, without copying their values.
//!
//! rdkafka's `send` looks up the topic and copies the value for each message, which `perf/run
//! kafka` shows to be a large part of the sink's cost.

use std::collections::VecDeque;
use std::ffi::{CString, c_void};
use std::ptr;
use std::rc::Rc;
use std::time::Duration;

use rdkafka::bindings::{
    rd_kafka_message_t, rd_kafka_produce_batch, rd_kafka_queue_cb_event_enable,
    rd_kafka_queue_destroy, rd_kafka_queue_get_main, rd_kafka_queue_length, rd_kafka_queue_t,
    rd_kafka_t, rd_kafka_topic_destroy, rd_kafka_topic_new,
};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _};
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;
use tokio::sync::Notify;

use super::delivery_reports::DeliveryReports;
use crate::queue::broker::MessageBatch;

/// The indexes of a batch's messages for one partition.
#[derive(Clone, Copy)]
pub(super) struct PartitionMessages<'a> {
    pub topic: &'a str,
    pub partition: u32,
    pub messages: &'a [usize],
}

/// Owns the librdkafka client and the batches whose memory it reads.
pub(super) struct BatchProducer {
    // Declared first so that it is dropped first, which ends the threads that read `borrowed`.
    client: BaseProducer<DeliveryReports>,
    /// The batches that librdkafka may still read, with their IDs, oldest first.
    borrowed: VecDeque<(usize, Rc<MessageBatch>)>,
    /// Our own handle to the queue on which librdkafka puts delivery reports, errors and logs.
    events: *mut rd_kafka_queue_t,
}

/// Called on a librdkafka thread when the event queue stops being empty.
unsafe extern "C" fn on_event(_: *mut rd_kafka_t, notify: *mut c_void) {
    // SAFETY: `BatchProducer::new` passes a `Notify` that outlives the registration of this callback.
    unsafe { &*notify.cast::<Notify>() }.notify_one();
}

impl Drop for BatchProducer {
    fn drop(&mut self) {
        // SAFETY: the handle is valid, and is released once, before the client. librdkafka calls
        // and removes the callback under the queue's lock, so no call is running afterwards.
        unsafe {
            rd_kafka_queue_cb_event_enable(self.events, None, ptr::null_mut());
            rd_kafka_queue_destroy(self.events);
        }
    }
}

impl BatchProducer {
    pub(super) fn new(client: BaseProducer<DeliveryReports>) -> Self {
        let notify = ptr::from_ref(&client.context().has_events);
        // SAFETY: the client is alive. It keeps its context, and so `notify`, in an `Arc` until
        // after `drop` has removed the callback.
        let events = unsafe {
            let events = rd_kafka_queue_get_main(client.client().native_ptr());
            rd_kafka_queue_cb_event_enable(events, Some(on_event), notify.cast_mut().cast());
            events
        };
        Self {
            client,
            borrowed: VecDeque::new(),
            events,
        }
    }

    /// Handles all queued events. The queue must be emptied, or `on_event` is not called again.
    pub(super) fn poll(&self) {
        // SAFETY: the handle is valid until `drop`.
        while unsafe { rd_kafka_queue_length(self.events) } > 0 {
            self.client.poll(Duration::ZERO);
        }
    }

    pub(super) fn client(&self) -> &BaseProducer<DeliveryReports> {
        &self.client
    }

    /// Queues a partition's messages under a `batch_id` from `DeliveryState::add_batch`. An error
    /// says how many were queued before it.
    pub(super) fn queue(
        &mut self,
        batch_id: usize,
        batch: &Rc<MessageBatch>,
        group: PartitionMessages<'_>,
    ) -> Result<(), (usize, Code)> {
        if group
            .messages
            .iter()
            .any(|&it| !batch.message(it).headers.0.is_empty())
        {
            return self.queue_singly(batch_id, batch, group);
        }
        if self
            .borrowed
            .back()
            .is_none_or(|(last, _)| *last != batch_id)
        {
            self.borrowed.push_back((batch_id, Rc::clone(batch)));
        }
        let raw = |part: Option<&[u8]>| {
            part.map_or((ptr::null_mut(), 0), |part| {
                (part.as_ptr() as *mut c_void, part.len())
            })
        };
        let native = |&index| {
            let message = batch.message(index);
            let ((payload, len), (key, key_len)) = (raw(message.value), raw(message.key));
            rd_kafka_message_t {
                err: NO_ERROR,
                rkt: ptr::null_mut(),
                partition: 0,
                payload,
                len,
                key,
                key_len,
                offset: 0,
                _private: ptr::without_provenance_mut(batch_id),
            }
        };
        let mut messages: Vec<_> = group.messages.iter().map(native).collect();
        let name = CString::new(group.topic).map_err(|_| (0, Code::InvalidTopic))?;
        let (partition, count) = (group.partition as i32, messages.len() as i32);
        // SAFETY: the client, the name and the array outlive the calls, and the topic is checked
        // and released once. Keys are copied. Values are only read, until their delivery reports
        // arrive or the client is dropped, and `borrowed` keeps them alive that long.
        unsafe {
            let topic = rd_kafka_topic_new(
                self.client.client().native_ptr(),
                name.as_ptr(),
                ptr::null_mut(),
            );
            if topic.is_null() {
                return Err((0, Code::InvalidTopic));
            }
            rd_kafka_produce_batch(topic, partition, 0, messages.as_mut_ptr(), count);
            rd_kafka_topic_destroy(topic);
        }
        match messages.iter().position(|message| message.err != NO_ERROR) {
            Some(first) => Err((first, messages[first].err.into())),
            None => Ok(()),
        }
    }

    /// `rd_kafka_produce_batch` takes no headers.
    fn queue_singly(
        &self,
        batch_id: usize,
        batch: &MessageBatch,
        group: PartitionMessages<'_>,
    ) -> Result<(), (usize, Code)> {
        for (queued, message) in group
            .messages
            .iter()
            .map(|&it| batch.message(it))
            .enumerate()
        {
            let add = |all: OwnedHeaders, (key, value)| all.insert(Header { key, value });
            let record = BaseRecord {
                key: message.key,
                payload: message.value,
                ..BaseRecord::with_opaque_to(group.topic, batch_id)
                    .partition(group.partition as i32)
                    .headers(message.headers.fold(OwnedHeaders::new(), add))
            };
            (self.client.send(record))
                .map_err(|(error, _)| (queued, error.rdkafka_error_code().unwrap_or(Code::Fail)))?;
        }
        Ok(())
    }

    /// Frees the batches that are fully delivered.
    pub(crate) fn release_delivered(&mut self) {
        let first_pending = self.client.context().state().first;
        while self
            .borrowed
            .pop_front_if(|(batch_id, _)| *batch_id < first_pending)
            .is_some()
        {}
    }
}
