/* libnvidia-ml, built against NVIDIA's header. Each answer is the file $FAKE_NVML/<device>/<name>.
 * A missing file is "not supported", "!N" is error N, and "stall" never returns. The file `all` overrides the rest.
 * The newer temperature call is left out, as it is from an older driver. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A handle is the device's number plus one. The slices of card 0 are the devices from 100. */
#define NUMBER(device) ((int)(intptr_t)(device) - 1)
#define HANDLE(number) ((nvmlDevice_t)(intptr_t)((number) + 1))
#define SYSTEM HANDLE(99)
#define CHECK(call) do { nvmlReturn_t status = (call); if (status) return status; } while (0)

static char *path_of(nvmlDevice_t device, const char *name) {
    static __thread char path[4096];
    snprintf(path, sizeof path, "%s/%d/%s", getenv("FAKE_NVML"), NUMBER(device), name);
    return path;
}

static nvmlReturn_t text(nvmlDevice_t device, const char *name, char *out, unsigned size) {
    FILE *file = fopen(path_of(device, "all"), "r");
    if (!file && !(file = fopen(path_of(device, name), "r"))) return NVML_ERROR_NOT_SUPPORTED;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    while (!strcmp(out, "stall")) pause();
    return out[0] == '!' ? atoi(out + 1) : NVML_SUCCESS;
}

static nvmlReturn_t wide(nvmlDevice_t device, const char *name, unsigned long long *out) {
    char digits[32];
    CHECK(text(device, name, digits, sizeof digits));
    return *out = strtoull(digits, NULL, 10), NVML_SUCCESS;
}

static nvmlReturn_t narrow(nvmlDevice_t device, const char *name, unsigned *out) {
    unsigned long long value;
    CHECK(wide(device, name, &value));
    return *out = value, NVML_SUCCESS;
}

#define TEXT(call, name) nvmlReturn_t call(nvmlDevice_t d, char *out, unsigned size) { return text(d, name, out, size); }
#define NARROW(call, name) nvmlReturn_t call(nvmlDevice_t d, unsigned *out) { return narrow(d, name, out); }
TEXT(nvmlDeviceGetUUID, "uuid")
TEXT(nvmlDeviceGetName, "name")
TEXT(nvmlDeviceGetSerial, "serial")
TEXT(nvmlDeviceGetVbiosVersion, "vbios")
NARROW(nvmlDeviceGetEnforcedPowerLimit, "power_limit_mw")
NARROW(nvmlDeviceGetPowerManagementDefaultLimit, "default_power_limit_mw")
NARROW(nvmlDeviceGetPowerUsage, "power_mw")
NARROW(nvmlDeviceGetPcieReplayCounter, "replays")
NARROW(nvmlDeviceGetCurrPcieLinkGeneration, "generation")
NARROW(nvmlDeviceGetMaxPcieLinkGeneration, "max_generation")
NARROW(nvmlDeviceGetCurrPcieLinkWidth, "width")
NARROW(nvmlDeviceGetMaxPcieLinkWidth, "max_width")
NARROW(nvmlDeviceGetMaxMigDeviceCount, "most_slices")

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return narrow(SYSTEM, "start", &flags); }
const char *nvmlErrorString(nvmlReturn_t status) { return "an error of the fake"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(SYSTEM, "driver", out, size); }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { return narrow(SYSTEM, "count", count); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    return narrow(*device = HANDLE(index), "bus", &index);
}
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *wanted, nvmlDevice_t *device) {
    char uuid[96];
    for (int number = 0; number < 108; number++) {
        nvmlReturn_t status = text(HANDLE(number), "uuid", uuid, sizeof uuid);
        if (status == NVML_ERROR_GPU_IS_LOST) return status; /* "if any GPU has fallen off the bus" */
        if (!status && !strcmp(uuid, wanted)) return *device = HANDLE(number), NVML_SUCCESS;
    }
    return NVML_ERROR_NOT_FOUND;
}
nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *device) {
    unsigned wanted, bus;
    if (sscanf(address, "0000:%x:00.0", &wanted) != 1) return NVML_ERROR_INVALID_ARGUMENT;
    for (int number = 0; number < 16; number++)
        if (!narrow(HANDLE(number), "bus", &bus) && bus == wanted) return *device = HANDLE(number), NVML_SUCCESS;
    return NVML_ERROR_NOT_FOUND;
}
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t d, unsigned *count, nvmlProcessInfo_t *processes) {
    CHECK(narrow(d, "processes", count));
    return *count && !processes ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t d, unsigned *now, unsigned *pending) { return narrow(d, "mig", now); }
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t card, unsigned index, nvmlDevice_t *slice) {
    return access(path_of(*slice = HANDLE(100 + index), "uuid"), R_OK) ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t slice, nvmlDevice_t *card) {
    return *card = HANDLE(0), NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *pci) {
    return narrow(d, "bus", &((nvmlPciInfo_t *)memset(pci, 0, sizeof *pci))->bus);
}
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t d, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    CHECK(wide(d, "memory_total", &memory->total));
    return wide(d, "memory_used", &memory->used);
}
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t d, nvmlTemperatureSensors_t sensor, unsigned *out) {
    return sensor == NVML_TEMPERATURE_GPU ? narrow(d, "temperature", out) : NVML_ERROR_INVALID_ARGUMENT;
}
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t d, nvmlClockType_t type, unsigned *out) {
    return type == NVML_CLOCK_SM ? narrow(d, "clock", out) : NVML_ERROR_INVALID_ARGUMENT;
}
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t d, unsigned long long *out) {
    return wide(d, "clock_reasons", out);
}
nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t d, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
                                         unsigned long long *out) {
    return wide(d, type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "corrected" : "uncorrected", out);
}
nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t d, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                                       unsigned *failed) {
    CHECK(narrow(d, "remapped", corrected));
    CHECK(narrow(d, "remap_pending", pending));
    return *uncorrected = 0, narrow(d, "remap_failed", failed);
}
nvmlReturn_t nvmlDeviceGetRetiredPages(nvmlDevice_t d, nvmlPageRetirementCause_t cause, unsigned *count,
                                       unsigned long long *addresses) {
    return narrow(d, "retired_of_each_cause", count);
}
nvmlReturn_t nvmlDeviceGetRetiredPagesPendingStatus(nvmlDevice_t d, nvmlEnableState_t *pending) {
    return narrow(d, "retirement_pending", (unsigned *)pending);
}
nvmlReturn_t nvmlDeviceGetEccMode(nvmlDevice_t d, nvmlEnableState_t *now, nvmlEnableState_t *pending) {
    return narrow(d, "ecc", (unsigned *)now);
}
nvmlReturn_t nvmlDeviceGetDefaultEccMode(nvmlDevice_t d, nvmlEnableState_t *mode) {
    return narrow(d, "default_ecc", (unsigned *)mode);
}
nvmlReturn_t nvmlDeviceGetSramEccErrorStatus(nvmlDevice_t d, nvmlEccSramErrorStatus_t *status) {
    if (status->version != nvmlEccSramErrorStatus_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    return narrow(d, "sram_threshold_exceeded", &status->bThresholdExceeded);
}
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t d, unsigned link, nvmlEnableState_t *is_active) {
    char name[32];
    snprintf(name, sizeof name, "link_%u", link);
    return narrow(d, name, (unsigned *)is_active);
}
_Static_assert(NVML_FI_DEV_NVLINK_GET_STATE == 165 && NVML_FI_DEV_GET_GPU_RECOVERY_ACTION == 230, "the tests' fields");
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t d, int count, nvmlFieldValue_t *fields) {
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        char name[32];
        snprintf(name, sizeof name, "field_%u_%u", field->fieldId, field->scopeId);
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        field->nvmlReturn = wide(d, name, &field->value.ullVal);
    }
    return NVML_SUCCESS;
}

static nvmlDevice_t listened_to;
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *events) { return *events = (nvmlEventSet_t)SYSTEM, NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t d, unsigned long long types, nvmlEventSet_t events) {
    return listened_to = d, types == nvmlEventTypeXidCriticalError ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t events, nvmlEventData_t *event, unsigned milliseconds) {
    if (wide(listened_to, "xid", &event->eventData)) return NVML_ERROR_TIMEOUT;
    return unlink(path_of(listened_to, "xid")), NVML_SUCCESS;
}
