export type Sdk = typeof import('@aws-sdk/client-dynamodb');
export type SdkClient = InstanceType<Sdk['DynamoDBClient']>;

let loading: Promise<Sdk> | undefined;

/** On first use, so that importing the store needs no driver. */
export function loadSdk(): Promise<Sdk> {
  return (loading ??= import('@aws-sdk/client-dynamodb'));
}
