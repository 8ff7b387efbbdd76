"""What a Spark session says about its cluster: its slots and addresses."""

import logging
import math
import time
from fractions import Fraction
from typing import Any

from pyspark.sql import SparkSession

from sharedtraining.transport.addresses import LOOPBACK, Address, address_of, configured_address, route_to
from sharedtraining.transport.config import TransportConfig

log = logging.getLogger("sharedtraining")

_REGISTRATION_SECONDS = 20.0


def is_connect(spark_object: object) -> bool:
    """Whether a session or DataFrame is Spark Connect's, which has no SparkContext."""
    return type(spark_object).__module__.startswith("pyspark.sql.connect")


def setting(spark: SparkSession, key: str, default: str = "") -> str:
    value = spark.conf.get(key, None) if is_connect(spark) else spark.sparkContext.getConf().get(key)
    return default if value is None else value


def is_local(spark: SparkSession) -> bool:
    """Whether all tasks run on the driver's machine."""
    return is_local_master(setting(spark, "spark.master"))


def is_local_master(master: str) -> bool:
    return master.startswith("local")


def is_local_thread_pool(spark: SparkSession) -> bool:
    """Whether the master is `local[...]`, whose tasks are threads of the driver, and not executors that come and go."""
    return setting(spark, "spark.master").partition("[")[0] == "local"


def is_elastic(spark: SparkSession) -> bool:
    """Whether asking for more tasks than there are slots may bring more executors."""
    enabled = setting(spark, "spark.dynamicAllocation.enabled").lower() == "true"
    return enabled and not is_local_thread_pool(spark)


def workers(spark: SparkSession, asked: int | None) -> int:
    """By default one for each slot, and more only if asking may bring more executors."""
    available = slots(spark)
    if asked is not None and asked > available and not is_elastic(spark):
        log.warning("Training on %d workers, not %d: Spark has no more task slots", available, asked)
        return available
    return asked or available


def slots(spark: SparkSession, enough: float | None = None) -> int:
    """How many tasks can run at once.

    Executors that a new application is still waiting for get a moment to show. If a number would be `enough`, it
    waits only while there are fewer and more are coming.
    """
    if is_connect(spark):
        # Connect hides the executors, but a range is cut into one partition for each core.
        cores = spark.range(1 << 16).selectExpr("spark_partition_id() + 1 as n").groupBy().max().head()[0]  # type: ignore[index]
        return max(1, cores // Fraction(setting(spark, "spark.task.cpus", "1")))
    context: Any = spark.sparkContext
    scheduler = context._jsc.sc()
    profile = scheduler.resourceProfileManager().defaultResourceProfile()
    expected = 1 if is_elastic(spark) or scheduler.isLocal() else configured_slots(spark)
    deadline = context.startTime / 1000 + (0 if scheduler.isLocal() else _REGISTRATION_SECONDS)
    found, before = scheduler.maxNumConcurrentTasks(profile), -1
    least, most = (expected, math.inf) if enough is None else (min(enough, 1), enough)
    while time.time() < deadline and (found < least or before != found < most):
        time.sleep(1)
        before, found = found, scheduler.maxNumConcurrentTasks(profile)
    return found or expected


def busy_slots(spark: SparkSession) -> int:
    """The tasks that are running now. Spark Connect does not tell, so there it is 0."""
    if is_connect(spark):
        return 0
    context: Any = spark.sparkContext
    return sum(map(int, context._jsc.sc().taskScheduler().runningTasksByExecutors().values().mkString(" ").split()))


def slots_per_executor(spark: SparkSession) -> int:
    """As many tasks as both its cores and its GPUs allow."""
    slots = int(setting(spark, "spark.executor.cores", "1")) // Fraction(setting(spark, "spark.task.cpus", "1"))
    if gpus := Fraction(setting(spark, "spark.task.resource.gpu.amount", "0")):
        slots = min(slots, int(setting(spark, "spark.executor.resource.gpu.amount", "1")) // gpus)
    return max(1, slots)


def configured_slots(spark: SparkSession) -> int:
    """Those that an application without dynamic allocation has asked for."""
    master, cpus = setting(spark, "spark.master"), Fraction(setting(spark, "spark.task.cpus", "1"))
    if master.startswith("local-cluster["):
        return max(1, math.prod(map(int, master.removeprefix("local-cluster[").split(",")[:2])) // cpus)
    if not (cores := setting(spark, "spark.cores.max")):
        return int(setting(spark, "spark.executor.instances", "1")) * slots_per_executor(spark)
    if each := setting(spark, "spark.executor.cores"):
        return max(1, int(cores) // int(each)) * slots_per_executor(spark)
    return max(1, int(cores) // cpus)


def coordinator_address(spark: SparkSession, config: TransportConfig) -> Address:
    """The settings' address; else loopback when all is on this machine; else the one Spark uses for the driver."""
    if (configured := configured_address(config)) is not None:
        return configured
    if is_connect(spark):
        ip = route_to(spark.client.host)
        if not ip.startswith("127."):
            return address_of(ip)
    if is_local(spark):
        return LOOPBACK
    return address_of(setting(spark, "spark.driver.host"))
