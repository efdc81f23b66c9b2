// The engine's own declarations of libfabric, against those of libfabric-dev.
#include "rdma/libfabric.h"

#include <doctest/doctest.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <cstddef>

using namespace kps::ofi;

#define SAME(ours, theirs, field)                          \
  CHECK(offsetof(ours, field) == offsetof(theirs, field)); \
  CHECK(sizeof(ours::field) == sizeof(theirs::field))

TEST_CASE("the fields of libfabric that kps uses lie where its headers have them") {
  SAME(Info, fi_info, next);
  SAME(Info, fi_info, caps);
  SAME(Info, fi_info, mode);
  SAME(Info, fi_info, ep_attr);
  SAME(Info, fi_info, domain_attr);
  SAME(Info, fi_info, fabric_attr);
  SAME(EndpointAttributes, fi_ep_attr, type);
  SAME(EndpointAttributes, fi_ep_attr, protocol);
  SAME(DomainAttributes, fi_domain_attr, resource_mgmt);
  SAME(FabricAttributes, fi_fabric_attr, name);
  SAME(DomainAttributes, fi_domain_attr, name);
  SAME(DomainAttributes, fi_domain_attr, threading);
  SAME(DomainAttributes, fi_domain_attr, data_progress);
  SAME(DomainAttributes, fi_domain_attr, mr_mode);
  SAME(DomainAttributes, fi_domain_attr, mr_key_size);
  SAME(FabricAttributes, fi_fabric_attr, prov_name);
  SAME(AddressesAttributes, fi_av_attr, type);
  SAME(QueueAttributes, fi_cq_attr, format);
  SAME(QueueAttributes, fi_cq_attr, wait_obj);
  SAME(QueueEntry, fi_cq_msg_entry, op_context);
  SAME(QueueEntry, fi_cq_msg_entry, len);
  SAME(QueueError, fi_cq_err_entry, op_context);
  SAME(QueueError, fi_cq_err_entry, err);
  SAME(Id, fid, ops);
  SAME(Id::Calls, fi_ops, close);
  SAME(Id::Calls, fi_ops, bind);
  SAME(Id::Calls, fi_ops, control);
  SAME(Registration, fid_mr, mem_desc);
  SAME(Registration, fid_mr, key);
  SAME(Addresses, fid_av, ops);
  SAME(Addresses::Calls, fi_ops_av, insert);
  SAME(Queue, fid_cq, ops);
  SAME(Queue::Calls, fi_ops_cq, read);
  SAME(Queue::Calls, fi_ops_cq, readerr);
  SAME(Endpoint, fid_ep, cm);
  SAME(Endpoint, fid_ep, msg);
  SAME(Endpoint, fid_ep, rma);
  SAME(Endpoint::Messages, fi_ops_msg, recv);
  SAME(Endpoint::Messages, fi_ops_msg, send);
  SAME(Endpoint::Naming, fi_ops_cm, getname);
  SAME(Endpoint::Rma, fi_ops_rma, read);
  SAME(Domain, fid_domain, ops);
  SAME(Domain, fid_domain, mr);
  SAME(Domain::Calls, fi_ops_domain, av_open);
  SAME(Domain::Calls, fi_ops_domain, cq_open);
  SAME(Domain::Calls, fi_ops_domain, endpoint);
  SAME(Domain::Memory, fi_ops_mr, reg);
  SAME(Fabric, fid_fabric, ops);
  SAME(Fabric::Calls, fi_ops_fabric, domain);
  SAME(Fabric::Calls, fi_ops_fabric, trywait);
}

TEST_CASE("what kps allocates for libfabric is large enough") {
  CHECK(sizeof(Context) >= sizeof(fi_context2));
  CHECK(sizeof(AddressesAttributes) >= sizeof(fi_av_attr));
  CHECK(sizeof(QueueAttributes) >= sizeof(fi_cq_attr));
  CHECK(sizeof(QueueEntry) == sizeof(fi_cq_msg_entry));
  CHECK(sizeof(QueueError) >= sizeof(fi_cq_err_entry));
}

TEST_CASE("kps has libfabric's constants") {
  const std::pair<uint64_t, uint64_t> pairs[] = {
      {kVersion, FI_VERSION(1, 18)},
      {kRma, FI_RMA},
      {kRead, FI_READ},
      {kReceive, FI_RECV},
      {kSend, FI_SEND},
      {kSend, FI_TRANSMIT},
      {kMessages, FI_MSG},
      {kAnyPeer, FI_ADDR_UNSPEC},
      {kRemoteRead, FI_REMOTE_READ},
      {kRemoteCommunication, FI_REMOTE_COMM},
      {kNumericHost, FI_NUMERICHOST},
      {kSource, FI_SOURCE},
      {kContext, FI_CONTEXT},
      {kContext2, FI_CONTEXT2},
      {kMrLocal, FI_MR_LOCAL},
      {kMrVirtualAddress, FI_MR_VIRT_ADDR},
      {kMrAllocated, FI_MR_ALLOCATED},
      {kMrProviderKey, FI_MR_PROV_KEY},
      {kReliableDatagrams, FI_EP_RDM},
      {kThreadPerDomain, FI_THREAD_DOMAIN},
      {kManualProgress, FI_PROGRESS_MANUAL},
      {kManagedResources, FI_RM_ENABLED},
      {kTable, FI_AV_TABLE},
      {kMessageFormat, FI_CQ_FORMAT_MSG},
      {kNoWait, FI_WAIT_NONE},
      {kWaitFd, FI_WAIT_FD},
      {kGetWait, FI_GETWAIT},
      {kEnable, FI_ENABLE},
      {kErrorAvailable, FI_EAVAIL},
  };
  for (const auto& [ours, theirs] : pairs) CHECK(ours == theirs);
}
